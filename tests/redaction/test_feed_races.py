"""The feed is corrected while something else happens to it."""

import asyncio

import pytest

from tests.redaction.conftest import CARD, redact
from tests.store import raw
from tests.support.stack import Refused
from turnstream.store.redaction import feed


async def test_two_processes_that_correct_the_feed_at_once_leave_it_in_order(rig, holders, monkeypatch):
    session = await rig.session("hello", CARD)
    await rig.feed(session)
    publish_again, second, has_looked, may_go_on = feed._publish_again, [], asyncio.Event(), asyncio.Event()

    async def in_turns(store, log, first, last):
        """The second sees the old copies and the first one's new ones, and is then slow."""
        if second:
            has_looked.set()
            await may_go_on.wait()
        await publish_again(store, log, first, last)
        if not second:
            second.append(asyncio.create_task(feed.correct(store, log, log.state.redactions)))
            await has_looked.wait()

    monkeypatch.setattr(feed, "_publish_again", in_turns)
    await redact(rig, session)
    await rig.feed(session)

    may_go_on.set()
    await second[0]

    assert raw.first_appearances(await raw.feed(rig.nc, rig.namespace)) == await rig.events(session)
    assert await holders() == []


async def test_a_redaction_that_waits_for_the_feed_gives_up_after_a_restore(rig, monkeypatch):
    """The log that it holds may then have events that the store has not."""
    session = await rig.session(CARD)
    has_reached = feed.has_reached

    async def restored_meanwhile(store, log):
        store.bus.continuity.note_break()
        return await has_reached(store, log)

    monkeypatch.setattr(feed, "has_reached", restored_meanwhile)

    with pytest.raises(Refused, match="the store was restored"):
        await redact(rig, session)
