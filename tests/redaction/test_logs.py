"""What `redact` erases from a stored session, what it leaves, and what an auditor can still prove."""

import asyncio
import json
from hashlib import sha256

import pytest

from tests.redaction.conftest import CARD, holders_of, redact, without_card
from tests.store import raw
from tests.store.rig import call
from tests.store.test_audit import verify
from tests.support.stack import Refused, replica
from tests.support.waiting import until
from turnstream import Agent
from turnstream.bus.streams import PIPELINE
from turnstream.store.format.audit import BrokenChain, export_line
from turnstream.store.lifecycle.rebuild import rebuild_catalog


async def session_with_card(rig):
    prompts = "hello", f"My card is {CARD}.", call("repeat", text=CARD), "thanks"
    return await rig.session(*prompts, key="ticket-1", name=f"Card {CARD}", metadata={"cards": {CARD: [CARD]}})


@pytest.mark.parametrize("kind", ["live", "archived", "closed", "imported", "long", "read in bulk"])
async def test_the_text_is_gone_from_every_stream_and_all_else_is_as_it_was(rig, spare, kind):
    session = await session_with_card(rig)
    await rig.api.call(session, "schedule", timerId="t", message=f"Charge {CARD}", afterS=3_600)
    await rig.api.call(session, "follow_up", message=f"Again: {CARD}")
    if kind == "closed":
        await rig.api.call(session, "close", wait=True)
    if kind == "long":
        for _ in range(3):
            await rig.run(session, call("repeat", text=CARD, times=30_000))
            await rig.archive(session)
    if kind == "read in bulk":
        await rig.archive(session)
        await rig.run(session, call("repeat", text=CARD, times=60_000))  # Too large for a message of the stream.
        for number in range(5 * PIPELINE):
            await rig.api.call(session, "schedule", timerId="u", message=f"Order {number}, {CARD}", afterS=3_600)
    if kind == "archived":
        await rig.archive(session)
    if kind == "imported":
        await spare.import_(await rig.export(session))
        rig = spare
    await rig.feed(session)
    events, state = await rig.events(session), await rig.state(session)

    reply = await redact(rig, session, actor="dpo", reason=f"Ticket 9, card {CARD}")

    assert await holders_of(rig.nc, rig.namespace) == []
    *kept, redacted = await rig.events(session)
    assert kept == without_card(events)
    assert redacted["seqs"] == [event["seq"] for event in events if CARD in json.dumps(event)]
    assert (redacted["actor"], redacted["reason"]) == ("dpo", "Ticket 9, card [redacted]")
    assert reply["sessions"] == [
        {"sessionId": session, "seq": redacted["seq"], "events": len(redacted["seqs"]), "files": 0}
    ]
    after = await rig.state(session)
    for name in ("key", "usage", "timers", "metadata", "closed", "status"):
        assert after.get(name) == without_card(state.get(name))
    assert verify(await rig.export(session), state["hash"]).redacted == tuple(c["number"] for c in redacted["commits"])
    assert await rig.listed(search="4111") == []
    if kind != "closed":
        await rig.run(session, "more")
        assert CARD not in repr(rig.model.requests[-1].messages)


async def test_a_text_that_is_not_there_writes_nothing(rig):
    session = await rig.session("hello")
    commits = await rig.commits(session)

    assert await redact(rig, session) == {"sessions": [], "kept": []}

    assert await rig.commits(session) == commits
    assert {json.loads(commit)["v"] for commit in commits} == {1}


async def test_the_reply_names_an_identifier_that_keeps_the_text(rig):
    session = await rig.session("I am jo@example.com", key="jo@example.com")

    assert (await redact(rig, session, text="jo@example.com"))["kept"] == ["key"]
    assert await rig.api.create(key="jo@example.com") == session


async def test_a_repeated_request_gets_the_first_reply_and_so_does_a_prompt_that_was_redacted(rig):
    session = await rig.session()
    accepted = await rig.api.call(session, "prompt", message=CARD, requestId="p")
    await rig.settled(session)
    first = await redact(rig, session, requestId="r")

    assert await redact(rig, session, requestId="r") == first
    assert await rig.api.call(session, "prompt", message=CARD, requestId="p") == accepted
    assert (await rig.state(session))["seq"] == first["sessions"][0]["seq"]


@pytest.mark.parametrize(
    ("before", "first", "after"),
    [(f"{CARD} and Jo Bloggs", "Jo Bloggs", "Thanks."), ("I am Jo Bloggs", "Jo Bloggs", CARD), (CARD, CARD, CARD)],
    ids=["another text", "another text that came since", "the same text that came since"],
)
async def test_a_request_id_that_is_used_again_is_refused_if_the_text_is_there(rig, holders, before, first, after):
    session = await rig.session(before)
    await redact(rig, session, text=first, requestId="r")
    await rig.run(session, after)
    commits = await rig.commits(session)

    with pytest.raises(Refused, match=r"conflict.*new `requestId`"):
        await redact(rig, session, requestId="r")

    assert await rig.commits(session) == commits
    await redact(rig, session, requestId="another")
    assert await holders() == []


@pytest.mark.parametrize("place", [0, 1, 2], ids=["prompt", "call", "result"])
async def test_a_repeated_request_for_a_message_gets_the_first_reply(rig, place):
    session = await rig.session(call("repeat", text="913"), "thanks")
    seq = (await rig.api.call(session, "get_messages"))["messages"][place]["seq"]

    assert await redact(rig, session, seq=seq, requestId="r") == await redact(rig, session, seq=seq, requestId="r")


@pytest.mark.parametrize(
    "fields",
    [{"text": CARD, "seq": 2}, {"text": " a "}, {"text": "dact"}, {"seq": 1}, {"seq": 999}],
)
async def test_a_request_that_could_do_harm_is_refused(rig, fields):
    session = await rig.session(CARD)
    commits = await rig.commits(session)

    with pytest.raises(Refused, match="invalid_request") as refusal:
        await redact(rig, session, **fields)

    assert CARD not in refusal.value.message
    assert await rig.commits(session) == commits


async def test_no_hash_that_remains_confirms_a_guess(rig):
    session = await rig.session()
    await rig.run(session, f"{CARD} and Jo Bloggs", requestId="p")
    [old] = [json.loads(commit) for commit in await rig.commits(session) if b"input_accepted" in commit]
    await redact(rig, session)
    [middle] = [json.loads(commit) for commit in await rig.commits(session) if b"input_accepted" in commit]
    fork = await rig.fork(session)
    await redact(rig, session, text="Jo Bloggs")

    stored = b"".join(await rig.commits(session) + await rig.commits(fork)).decode()
    [digest] = [record["digest"] for record in old["records"] if record["type"] == "_answered"]
    assert not any(secret in stored for secret in (old["salt"], middle["salt"], digest))
    assert (await rig.verify(session)).redacted


async def test_verify_fails_for_an_edit_that_no_event_vouches_for(rig):
    session = await session_with_card(rig)
    original = await rig.commits(session)
    await redact(rig, session)
    commits = await rig.commits(session)
    rewritten = next(place for place, commit in enumerate(commits) if b"My card is" in commit)
    untouched = next(place for place, commit in enumerate(commits) if b"hello" in commit)
    was = sha256(commits[untouched]).hexdigest().encode()
    forged = commits[untouched].replace(b'{"v":1,', b'{"v":3,"was":"%s",' % was).replace(b"hello", b"howdy")

    edits = {rewritten: commits[rewritten].replace(b"My card", b"No card"), untouched: forged}
    for place, commit in [*edits.items(), (rewritten, original[rewritten])]:
        with pytest.raises(BrokenChain, match=f"Commit {place + 1} was edited"):
            verify(map(export_line, [*commits[:place], commit, *commits[place + 1 :]]))
    with pytest.raises(BrokenChain, match="was edited"):
        verify(map(export_line, commits[:-1]))


async def test_it_reaches_forks_of_forks_and_a_later_fork_of_an_earlier_point_verifies(rig, holders):
    session = await session_with_card(rig)
    point = (await rig.state(session))["seq"]
    middle = await rig.fork(session)
    last = await rig.fork(middle)
    await rig.run(last, f"Once more: {CARD}")
    await rig.api.call(middle, "delete", wait=True)
    await rig.feed(session), await rig.feed(last)

    assert [one["sessionId"] for one in (await redact(rig, session))["sessions"]] == [session, last]

    later = await rig.fork(session, seq=point)
    cut = await rig.fork(later, seq=point + 1)
    assert await holders() == []
    for one in (session, last, later, cut):
        assert (await rig.verify(one)).redacted
        assert await rig.run(one, "more")


async def test_forks_and_prompts_that_race_it_keep_nothing(rig, holders):
    session = await session_with_card(rig)
    point = (await rig.state(session))["seq"]

    async def forks():
        return [await rig.fork(session, seq=point, requestId=f"f{number}") for number in range(8)]

    async def prompts():
        return [await rig.run(session, f"prompt {number}") for number in range(8)]

    made, answers, _ = await asyncio.gather(forks(), prompts(), redact(rig, session))

    assert answers == [f"Heard {11 + 2 * number} messages." for number in range(8)]
    assert await holders() == []
    for one in (session, *made):
        assert (await rig.verify(one)).redacted


async def test_another_process_serves_no_cached_copy_and_no_old_snapshot(rig, nats_url):
    session = await rig.session(CARD, call("repeat", text="x", times=300_000), "more")
    point = (await rig.state(session))["seq"]
    async with replica(nats_url, rig.namespace, Agent(name="default", model=rig.model), only=("compaction",)) as other:
        log = await other.store.logs.current(session)
        stale = log.state

        await redact(rig, session)
        log.state, now = stale, log.state
        await log.save_snapshot()  # As a frozen process would.
        log.state = now

        assert CARD not in repr(await log.refresh())
        assert CARD not in repr(await log.state_at(point))
        assert CARD not in repr(await other.store.logs.new(session).refresh())


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
async def test_a_redacted_session_survives_a_backup_and_a_lost_catalog(rig, spare, archived):
    session = await session_with_card(rig)
    await rig.feed(session)
    await redact(rig, session)
    if archived:
        await rig.archive(session)
    commits = await rig.commits(session)

    await spare.restore(await rig.back_up())
    await rig.drop_stream("CATALOG")
    await rig.start()
    await rebuild_catalog(rig.store, lambda _: None)

    assert await holders_of(spare.nc, spare.namespace) == []
    for each in (rig, spare):
        assert await each.commits(session) == commits
        await redact(each, session, text="thanks")
        assert (await each.verify(session)).redacted


async def test_a_reader_that_is_behind_meets_every_event_in_order_and_one_ahead_gets_repeats(rig):
    session = await rig.session("hello", CARD, "thanks")
    head = (await rig.state(session))["seq"]

    async def read_until(feed, done):
        events = []
        async for event in feed:
            events.append(event)
            if done(event):
                return events
        return None

    async with rig.client.feed(durable="ahead") as feed:
        before = await read_until(feed, lambda event: event.seq == head)
    await redact(rig, session)

    async with rig.client.feed(durable="ahead") as feed:
        *repeats, _ = await read_until(feed, lambda event: event.type == "redacted")
    assert repeats
    assert {event.idempotency_key for event in repeats} < {event.idempotency_key for event in before}
    assert [message.json for message in await rig.feed(session)] == await rig.events(session)


async def test_the_sweep_removes_what_a_slow_process_has_put_on_the_feed(rig, holders, monkeypatch):
    session = await rig.session(CARD)
    [late, *_] = [message for message in await rig.feed(session) if CARD.encode() in message.data]
    await redact(rig, session)
    await rig.nc.jetstream().publish(late.subject, late.data)
    assert await holders()

    monkeypatch.setattr("turnstream.store.redaction.leftovers.PASSES_AFTER_MS", (0,))

    async def is_swept():
        return not await holders() and not await rig.store.catalog.leftovers.keys()

    await until(is_swept, what="the sweep")
    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)


async def test_one_message_goes_with_its_copies_and_the_same_words_stay_elsewhere(rig):
    session = await rig.session("yes please", "yes please")
    first, answer, second, _ = (await rig.api.call(session, "get_messages"))["messages"]

    await redact(rig, session, seq=first["seq"], replacement="[gone]")
    await redact(rig, session, seq=answer["seq"], replacement="[gone]")

    messages = (await rig.api.call(session, "get_messages"))["messages"]
    assert [one["content"][0]["text"] for one in messages] == ["[gone]", "[gone]", "yes please", "Heard 3 messages."]
    assert messages[2] == second
    early = json.dumps([event for event in await rig.events(session) if event["seq"] < second["seq"] - 4])
    assert "yes please" not in early
    assert "Heard 1" not in early


async def test_a_call_and_its_result_go_by_their_seqs_and_stay_a_pair(rig, holders):
    session = await rig.session(call("repeat", text=CARD))
    await rig.feed(session)
    messages = (await rig.api.call(session, "get_messages"))["messages"]

    for message in messages[:3]:
        assert await holders()
        await redact(rig, session, seq=message["seq"])

    assert await holders() == []
    await rig.run(session, "more")
    _, asked, result, *_ = rig.model.requests[-1].messages
    assert (asked.tool_calls[0].id, result.text) == (result.tool_call_id, "[redacted]")
