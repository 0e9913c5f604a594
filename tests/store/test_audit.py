"""Export, import and verify."""

import asyncio
import json

import pytest

from tests.store import raw
from tests.store.rig import call, rigged
from tests.support.nats import NatsServer
from turnstream import ToolContext
from turnstream.store.format.audit import BrokenChain, Verifier, export_line, read_export


@pytest.fixture
async def elsewhere(tmp_path):
    with NatsServer(tmp_path) as server:
        async with rigged(server.url, "elsewhere") as started:
            yield started


def verify(lines, anchor=None):
    verifier = Verifier(anchor)
    for commit in read_export(lines):
        verifier.add(commit)
    return verifier.finish()


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
async def test_an_export_goes_on_in_another_server_under_its_own_id_and_key(rig, elsewhere, archived):
    session = await rig.session("one", call("repeat", text="x", times=400_000), key="ticket-1")
    if archived:
        await rig.archive(session)
    events = await rig.events(session)

    assert await elsewhere.import_(await rig.export(session)) == session

    assert await elsewhere.run(session, "more") == "Heard 7 messages."
    assert (await elsewhere.events(session))[: len(events)] == events
    assert await elsewhere.api.create(key="ticket-1") == session
    fed, logged = raw.first_appearances(await elsewhere.feed(session)), await elsewhere.events(session)
    assert all(
        one == event or one.get("ref") == f"event-{event['seq']}" for one, event in zip(fed, logged, strict=True)
    )
    verify(await elsewhere.export(session), (await rig.state(session))["hash"])


async def test_an_import_beside_the_original_is_another_session_and_leaves_it_its_key(rig):
    session = await rig.session("one", key="ticket-1")
    events = await rig.events(session)

    copy = await rig.import_(await rig.export(session))

    assert await rig.run(copy, "more") == "Heard 3 messages."
    assert await rig.events(session) == events
    assert raw.first_appearances(await rig.feed(copy)) == (await rig.events(copy))[len(events) :]
    # They have the same createdAt, so their random ids decide the order.
    assert sorted(info["sessionId"] for info in await rig.listed()) == sorted([copy, session])
    await rig.api.call(copy, "delete", wait=True)
    assert await rig.api.create(key="ticket-1") == session


async def test_the_export_of_a_fork_needs_no_parent(rig, elsewhere):
    fork = await rig.fork(await rig.session("one"))
    await rig.run(fork, "two")

    assert await elsewhere.import_(await rig.export(fork)) == fork
    assert await elsewhere.run(fork, "three") == "Heard 5 messages."


async def test_a_log_cut_at_any_commit_of_a_run_finishes_that_run_where_it_is_imported(rig, elsewhere):
    session = await rig.session(call("repeat", text="x"))
    lines = await rig.export(session)
    assert len(lines) >= 5

    for length in range(2, len(lines) + 1):
        copy = await elsewhere.import_(lines[:length])
        assert (await elsewhere.settled(copy))["text"] == "Heard 3 messages."
        types = [event["type"] for event in await elsewhere.events(copy)]
        assert [types.count(one) for one in ("tool_execution_end", "input_finished", "agent_settled")] == [1, 1, 1]


async def test_a_tool_that_was_running_at_the_export_runs_again_with_its_key(rig, elsewhere):
    keys, began, release = [], asyncio.Event(), asyncio.Event()

    async def charge(ctx: ToolContext) -> str:
        """Charge a card."""
        keys.append(ctx.idempotency_key)
        began.set()
        await release.wait()
        return "charged"

    await rig.start(tools=[charge])
    await elsewhere.start(tools=[charge])
    session = await rig.session()
    await rig.api.call(session, "prompt", message=call("charge"))
    await began.wait()
    lines = await rig.export(session)
    release.set()

    await elsewhere.import_(lines)

    assert (await elsewhere.settled(session))["outcome"] == "completed"
    assert keys == [keys[0]] * 2


async def test_verify_finds_any_commit_edited_dropped_or_moved_and_import_then_stores_nothing(rig):
    session = await rig.session("one", call("repeat", text="two"))
    commits, lines = await rig.commits(session), await rig.export(session)
    assert verify(lines)[:4] == (session, len(lines), *[(await rig.state(session))[field] for field in ("seq", "hash")])

    for at in range(len(lines) - 1):
        edited = commits[at].replace(b'"time":1', b'"time":2', 1)
        for damaged in (
            [*lines[:at], lines[at].replace(commits[at], edited), *lines[at + 1 :]],
            [*lines[:at], export_line(edited), *lines[at + 1 :]],
            [*lines[:at], *lines[at + 1 :]],
            [*lines[:at], lines[at + 1], lines[at], *lines[at + 2 :]],
            [*lines[: at + 1], *lines[at:]],
        ):
            with pytest.raises(BrokenChain, match=rf"(Line|commit) ({at + 1}|{at + 2})\b"):
                verify(damaged)
            with pytest.raises(BrokenChain):
                await rig.import_(damaged)
    assert len(await rig.listed()) == 1
    assert await rig.stored("BLOBS") == []


async def test_a_hash_from_the_feed_shows_a_tail_that_was_cut_off_or_rewritten(rig):
    session = await rig.session("one", "two")
    anchor = (await rig.feed(session))[-1].headers["Turnstream-Hash"]
    commits, lines = await rig.commits(session), await rig.export(session)
    verify(lines, anchor)

    for forged in (lines[:-1], [*lines[:-1], export_line(commits[-1].replace(b"Heard", b"Hoard"))]):
        verify(forged)
        with pytest.raises(BrokenChain, match="cut off or rewritten"):
            verify(forged, anchor)


async def test_verify_finds_a_commit_slipped_into_the_stream(rig):
    session = await rig.session("one")
    await rig.write_as_another_version(session, [{"type": "session_info_changed", "name": "forged"}], prev="0" * 64)

    with pytest.raises(BrokenChain, match="The chain breaks"):
        await rig.verify(session)


async def test_an_export_saved_by_a_windows_editor_reads_the_same(rig):
    lines = await rig.export(await rig.session("one"))
    saved = b"\xef\xbb\xbf" + b"\r\n".join(line.replace(b"\n", b"\r\n") for line in lines)

    assert verify(saved.splitlines(keepends=True)) == verify(lines)


@pytest.mark.parametrize(
    "records",
    [
        [{"type": "session_created", "agent": "not one.token"}],
        [{"type": "session_created"}],
        [{"type": "session_created", "agent": "default", "metadata": [9, 9]}],
        [{"type": "turn_end", "message": 3}],
    ],
)
async def test_a_sound_chain_of_commits_that_make_no_session_is_refused(rig, records):
    commit = {"v": 1, "id": "i", "prev": "", "seq": 1, "time": 1, "sessionId": "made-up", "records": records}

    with pytest.raises(BrokenChain, match="Commit 1"):
        await rig.import_([export_line(json.dumps(commit).encode())])
    assert await rig.listed() == []
