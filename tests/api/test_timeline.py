"""Forks and rewinds."""

from tests.support.desk import refusal, seen
from tests.support.waiting import until


async def test_a_fork_inherits_the_events_unchanged_and_its_feed_begins_with_its_lineage(desk):
    parent = await desk.start("A.", "B.", "C.")
    await parent.run("One.")
    await parent.steer(message="Waiting.")
    inherited = await parent.events()
    await parent.run("Two.")
    before, feed = await parent.get_state(), await desk.listen("events.>")

    fork = await desk.fork(parent, seq=len(inherited))
    *events, forked = await fork.events()
    assert (events, forked["parent"]) == (inherited, {"sessionId": parent.id, "seq": len(inherited)})
    await fork.run("Other.")
    assert seen(desk.model.requests[-1]) == ["One.", "A.", "Other."]
    assert await parent.get_state() == before
    assert (await until(lambda: [event for event in feed if event["sessionId"] == fork.id]))[0] == forked


async def test_a_fork_of_a_fork_can_start_from_its_own_or_an_inherited_point(desk):
    parent = await desk.start("A.", "B.", "C.")
    await parent.run("One.")
    inherited = await parent.head()
    await parent.run("Two.")
    child = await desk.fork(parent)
    await child.run("Three.")

    assert await (await desk.fork(child)).texts() == ["One.", "A.", "Two.", "B.", "Three.", "C."]
    early = await desk.fork(child, seq=inherited)
    assert (await early.get_state())["parent"] == {"sessionId": child.id, "seq": inherited}
    await early.run("Again.")
    assert await early.texts() == ["One.", "A.", "Again.", "Done."]


async def test_a_point_inside_a_run_is_no_boundary(desk):
    session = await desk.start()
    inside = (await session.run())["seq"]

    for request in (session.fork(seq=inside), session.rewind(seq=inside)):
        assert (await refusal(request)).startswith("not_a_boundary")


async def test_a_rewind_appends_and_the_branch_it_left_can_be_read_and_returned_to(desk):
    session = await desk.start("A.", "B.", "C.")
    await session.run("One.")
    first = await session.head()
    await session.run("Two.")
    second, log = await session.head(), await session.events()

    assert await session.rewind(seq=first, wait=True) == {"seq": second + 1}
    await session.run("Other.")
    assert await session.texts() == [*seen(desk.model.requests[-1]), "C."] == ["One.", "A.", "Other.", "C."]
    assert (await session.events())[:second] == log
    assert await (await desk.fork(session)).texts() == await session.texts()

    await session.rewind(seq=second)
    await session.run("Back.")
    assert seen(desk.model.requests[-1]) == [*await session.texts(seq=second), "Back."]


async def test_the_events_of_some_types_are_found_a_bounded_stretch_at_a_time(desk, monkeypatch):
    monkeypatch.setattr("turnstream.api.commands.reading.MAX_SCANNED_EVENTS", 7)
    session = await desk.start("A.", "B.")
    await session.run("One.")
    await session.run("Two.")
    events, types = await session.events(), ["input_finished", "agent_settled"]

    pages = [{"next": 0, "events": []}]
    while pages[-1]["next"] < len(events):
        pages.append(await session.get_events(after=pages[-1]["next"], types=types, limit=1))

    assert [event for page in pages for event in page["events"]] == [one for one in events if one["type"] in types]
    assert pages[1] == {"events": [], "head": len(events), "next": 7}
