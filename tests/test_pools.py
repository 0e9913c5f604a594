import asyncio
from contextlib import suppress

import pytest

from turnstream.pools import NOBODY, Exhausted, Holder, Pool, on_behalf_of

ANN, BOB, EVE = Holder.of("acme", "ann"), Holder.of("acme", "bob"), Holder.of("other", "ann")


def take_all(pool, holder):
    taken = []
    with on_behalf_of(holder), suppress(Exhausted):
        while True:
            taken.append(pool.take())
    return taken


@pytest.mark.parametrize(
    ("holder", "share"), [(NOBODY, 100), (Holder.of("acme"), 50), (ANN, 20), (Holder.of(None, "u"), 20)]
)
def test_a_holder_alone_gets_its_share_and_gets_it_again_after_giving_it_back(holder, share):
    pool = Pool("seats", 100)
    for _ in range(2):
        taken = take_all(pool, holder)
        assert len(taken) == share
        for held in taken * 2:
            held.release()
        assert pool.used == 0


def test_all_the_tokens_of_a_tenant_leave_room_for_another_tenant():
    pool = Pool("seats", 100)
    assert sum(len(take_all(pool, Holder.of("acme", f"user {n}"))) for n in range(100)) == 50
    with on_behalf_of(BOB), pytest.raises(Exhausted, match="This tenant has its share of seats"):
        pool.take()
    assert len(take_all(pool, EVE)) == 10


async def test_tenants_and_their_tokens_take_turns_however_many_wait():
    pool, served = Pool("seats", 1), []

    async def sit(holder):
        with on_behalf_of(holder):
            async with pool.turn():
                served.append(holder)

    with pool.take():
        waiting = [asyncio.create_task(sit(holder)) for holder in (ANN, ANN, ANN, BOB, EVE)]
        await asyncio.sleep(0)
    await asyncio.gather(*waiting)

    assert served == [ANN, EVE, BOB, ANN, ANN]


async def test_a_waiter_that_is_cancelled_before_or_as_it_is_served_keeps_nothing():
    pool = Pool("seats", 1)
    with pool.take():
        early, late, patient = (asyncio.create_task(pool.wait()) for _ in range(3))
        await asyncio.sleep(0)
        early.cancel()
        await asyncio.wait([early])
    late.cancel()

    (await patient).release()

    assert late.cancelled()
    assert (pool.used, pool.is_crowded) == (0, False)
