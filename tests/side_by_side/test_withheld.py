"""A provider's refusals, in sessions that both versions serve."""

import pytest

from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def refused(site, session, prompt):
    assert (await site.api.call(session, "prompt", message=prompt, wait=True))["outcome"] == "failed"


async def test_a_session_that_the_release_cut_is_whole_again(site):
    await site.checkout("api", "fanout")
    old_worker = await site.release("turns")
    session = await site.session("My name is Ann.")
    for _ in range(4):
        await refused(site, session, "refuse")
    assert "Ann" not in await site.run(session, "recite")

    await old_worker.aclose()
    await site.checkout("turns")
    assert "Ann" in await site.run(session, "recite")
    await site.check(session)

    await site.api.call(session, "restore_withheld")
    await site.check(session, formats={1, 2})


async def test_a_session_with_something_withheld_is_left_to_the_checkout(site):
    await site.checkout(*SERVICES)
    session = await site.session("My name is Ann.")
    await refused(site, session, "poison")
    await site.check(session)

    assert "Ann" in await site.run(session, "recite")
    await site.check(session, formats={1, 2})


async def test_a_cut_for_a_real_cause_is_narrowed_to_that_cause_within_one_run(site):
    await site.checkout("api", "fanout")
    old_worker = await site.release("turns")
    session = await site.session("My name is Ann.")
    for prompt in ("poison", "refuse", "refuse", "refuse"):
        await refused(site, session, prompt)

    await old_worker.aclose()
    await site.checkout("turns")
    recited = await site.run(session, "recite")
    assert "Ann" in recited
    assert "poison" not in recited
