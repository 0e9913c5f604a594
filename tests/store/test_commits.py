import json
from random import Random

import pytest

from tests.store import raw
from tests.store.rig import call
from tests.support.stack import Refused
from tests.support.waiting import until
from turnstream.protocol.formats import FORMAT
from turnstream.protocol.messages import TextContent
from turnstream.protocol.tools import ToolReply
from turnstream.store.format.commits import Commit, cut_after, is_event, pack, parse, unpack
from turnstream.testing import Call, Hold, Think

TEXTS = ["", "7", "short", "a text long enough to be shared", 'quote " and\nnewline \u2028 é 🙂', "[1, 2]" * 9]


def random_json(random, depth=2):
    """It has the fields and shapes that stand for references elsewhere in a commit."""
    if not depth or random.random() < 0.4:
        return random.choice([0, 1, [1, 0], None, True, 2.5, *TEXTS])
    return {name: random_json(random, depth - 1) for name in random.sample(["text", "message", "content", "x"], 2)}


def random_message(random):
    blocks = [
        {"type": "text", "text": random.choice(TEXTS)},
        {"type": "image", "data": random.choice(TEXTS), "mimeType": "image/png"},
        {"type": "thinking", "thinking": random.choice(TEXTS)},
        {"type": "toolCall", "id": "c", "name": "f", "arguments": {"a": random_json(random)}},
        {"type": "from_the_future", "payload": random_json(random)},
    ]
    optional = [("usage", {"input": random.randrange(2), "output": 5}), ("details", random_json(random))]
    return {"role": "any", "content": random.sample(blocks, random.randrange(4))} | dict(
        random.sample(optional, random.randrange(3))
    )


def random_log(random):
    """Each commit, with the records that went into it."""
    messages, known, seq, log = [random_message(random) for _ in range(4)], {}, 0, []
    for number in range(1, 9):
        records = []
        for _ in range(random.randrange(6)):
            message, args = random.choice(messages), {"a": random_json(random)}
            result = {"content": message["content"], "details": random_json(random)}
            record = random.choice(
                [
                    {"type": "message_end", "message": message},
                    {"type": "_screened", "message": message},
                    {"type": "agent_end", "messages": random.choices(messages, k=3)},
                    {"type": "tool_execution_start", "args": args},
                    {"type": "tool_execution_end", "result": result, "args": args},
                    {"type": "input_finished", "text": random.choice(TEXTS), "metadata": random.choice([{}, args])},
                    {"type": "queue_update", "steering": random.choices(TEXTS, k=2)},
                    {"type": "from_the_future", "result": "ok", "args": [5, 6], "message": 0, "text": 7},
                ]
            ) | {"fromTheFuture": random_json(random)}
            if is_event(record):
                seq += 1
                record |= {"sessionId": "s", "seq": seq, "time": number}
                record |= random.choice([{}, {"runId": "r1"}, {"runId": "r2"}])
            records.append(record)
        data, added = pack(records, known, version=1, number=number, commit_id="id", prev="", seq=seq, time=number)
        known = {} if random.random() < 0.2 else known | added
        log.append((Commit(number, "s", data), records))
    return log


def canonical(value):
    """Unlike ==, this tells 1 from true."""
    return json.dumps(value, sort_keys=True)


def test_any_records_come_out_of_a_commit_as_they_went_in():
    for seed in range(300):
        log = random_log(Random(seed))
        envelopes = {commit.number: parse(commit.data) for commit, _ in log}
        for commit, records in log:
            assert b"\n" not in commit.data, f"seed {seed}"
            assert canonical(unpack(commit, envelopes).records) == canonical(records), f"seed {seed}"


def test_a_commit_cut_after_any_event_keeps_exactly_the_records_up_to_it():
    for seed in range(100):
        log = random_log(Random(seed))
        envelopes = {commit.number: parse(commit.data) for commit, _ in log}
        for commit, records in log:
            for position, record in enumerate(records):
                if is_event(record) and record["seq"] < commit.seq:
                    cut = cut_after(commit, record["seq"])
                    kept = unpack(cut, envelopes | {cut.number: parse(cut.data)}).records
                    assert canonical(kept) == canonical(records[: position + 1]), f"seed {seed}"


@pytest.mark.parametrize("body", ["prompt", "image", "steer", "thinking", "answer", "argument", "result", "details"])
async def test_a_body_that_the_events_repeat_is_stored_once(rig, body):
    marks = {name: f"{name}MARK".ljust(24, "x") for name in ("prompt", "image", "steer", "thinking", "answer")}
    marks |= {name: f"{name}MARK".ljust(24, "x") for name in ("argument", "result", "details")}

    async def look(query: str) -> ToolReply:
        """Look something up."""
        return ToolReply(content=[TextContent(text=marks["result"])], details={"rows": marks["details"]})

    await rig.start(tools=[look])
    hold = Hold()
    rig.model.add([Think(marks["thinking"]), hold, Call("look", query=marks["argument"])], marks["answer"])
    session = await rig.session()
    image = {"type": "image", "data": marks["image"], "mimeType": "image/png"}
    await rig.api.call(session, "prompt", message=marks["prompt"], images=[image])
    await hold.reached()
    await rig.api.call(session, "steer", message=marks["steer"])
    hold.release()
    await rig.settled(session)

    assert json.dumps(await rig.events(session)).count(marks[body]) >= 3
    assert b"".join(await rig.commits(session)).count(marks[body].encode()) == 1


async def test_types_and_fields_of_a_later_version_are_kept_by_reads_the_feed_forks_and_archives(rig):
    session = await rig.session("one")
    later = [
        {"type": "session_info_changed", "name": "named", "colour": {"hue": 3}},
        {"type": "_later_note", "anything": 1},
        {"type": "mood_changed", "mood": ["sunny", 1], "result": "ok", "args": [5, 6]},
    ]
    await rig.write_as_another_version(session, later, signature="kept too")
    await rig.run(session, "two")
    fork = await rig.fork(session)
    await rig.archive(session, fork)
    await rig.start()

    fed = raw.first_appearances(await rig.feed(session))
    for events in (await rig.events(session), await rig.events(fork), fed):
        [named, mood] = [event for event in events if event["time"] == 1]
        assert named == later[0] | {"sessionId": session, "time": 1, "seq": named["seq"]}
        assert mood == later[2] | {"sessionId": session, "time": 1, "seq": named["seq"] + 1}
    assert (await rig.state(session))["name"] == "named"
    assert b"kept too" in b"".join(await rig.commits(fork))


async def test_a_session_in_a_newer_format_is_refused_and_left_alone_while_others_go_on(rig):
    session, other = await rig.session("one"), await rig.session()
    await rig.write_as_another_version(session, [{"type": "whatever"}], v=FORMAT + 1)
    [stream] = await rig.live_streams(session)
    before = await raw.messages(rig.nc, stream)

    for command, body in [("get_events", {}), ("prompt", {"message": "two"}), ("fork", {}), ("delete", {})]:
        with pytest.raises(Refused, match=rf"format {FORMAT + 1}.*Upgrade turnstream"):
            await rig.api.call(session, command, **body)

    assert await raw.messages(rig.nc, stream) == before
    await rig.run(other, "hello")
    listed = {info["sessionId"]: info.get("unreadable") for info in await rig.listed()}
    assert listed[other] is None and "Upgrade turnstream" in listed[session]


@pytest.mark.parametrize(
    "record",
    [{"type": "agent_settled"}, {"type": "message_end", "message": [9, 9]}, {"type": "_abort", "queue": "new"}],
)
async def test_a_damaged_session_is_listed_as_such_and_fails_neither_the_sweep_nor_the_feed(rig, record):
    session, other = await rig.session("one"), await rig.session("one")
    await rig.write_as_another_version(session, [record])
    await rig.start(archive_after_s=0.05)

    await until(lambda: rig.listed(archived=True), what="the sweep to archive the other session")
    await rig.run(other, "two")

    await rig.feed(other)
    listed = {info["sessionId"]: info.get("unreadable") for info in await rig.listed()}
    assert listed[other] is None and "is damaged: commit 5" in listed[session]


async def test_an_entry_of_a_newer_catalog_is_refused_by_its_version_before_it_is_decoded(rig):
    session = await rig.session()
    entry = {"v": FORMAT + 1, "archived": {"status": "dreaming"}}
    await rig.nc.jetstream().publish(f"{rig.namespace}.catalog.session.{session}", json.dumps(entry).encode())

    [listed] = await rig.listed()

    assert (listed["agent"], "Upgrade turnstream" in listed["unreadable"]) == ("default", True)


async def test_only_the_commit_that_uses_something_new_has_the_new_format(rig):
    session = await rig.session("one")
    for args in ({"order": 7}, {"order": 8}):
        await rig.api.call(session, "approve", approvalId=await rig.ask_for_refund(session), allow=True, args=args)
        await rig.settled(session)

    newer = [commit for commit in map(parse, await rig.commits(session)) if commit.v > 1]

    assert [(commit.v, commit.records[0]["args"]) for commit in newer] == [(2, {"order": 8})]


async def test_a_fork_inside_a_commit_takes_nothing_past_its_point(rig):
    session, hold = await rig.session(), Hold()
    rig.model.add([hold, "never said"])
    await rig.api.call(session, "prompt", message="one")
    await hold.reached()
    await rig.api.call(session, "close", wait=True)
    events = await rig.events(session)
    point = next(event["seq"] for event in events if event["type"] == "agent_settled")
    assert point not in [json.loads(commit)["seq"] for commit in await rig.commits(session)]

    fork = await rig.fork(session, seq=point)
    await rig.start()

    *inherited, forked = await rig.events(fork)
    assert inherited == events[:point]
    assert forked["parent"] == {"sessionId": session, "seq": point}
    await rig.run(fork, call("repeat", text="still open"))
    assert (await rig.verify(fork)).session_id == fork


async def test_commits_larger_than_a_message_survive_a_cold_read_a_fork_and_an_archive(rig):
    session = await rig.session(call("repeat", text="0123456789", times=300_000))
    events = await rig.events(session)
    assert max(map(len, await rig.commits(session))) > rig.nc.max_payload

    await rig.start()
    assert await rig.events(session) == events
    assert (await rig.events(await rig.fork(session)))[:-1] == events
    await rig.archive(session)
    await rig.start()
    assert await rig.events(session) == events
    assert (await rig.verify(session)).head == len(events)
    kinds = {blob.subject.split(".")[3] for blob in await rig.stored("BLOBS") if session in blob.subject}
    assert kinds <= {"segment", "snapshot"}
