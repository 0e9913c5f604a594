"""The invariants, checked against the callers' records, the tools' journal and the raw feed. Each yields what broke."""

import json
import re
from collections import Counter, defaultdict
from hashlib import sha256
from typing import NamedTuple

from tests.store import raw


class Evidence(NamedTuple):
    """All that is known of one session."""

    events: list
    commits: list
    feed: list
    inputs: list
    journal: list

    def of(self, event_type):
        return [event for event in self.events if event["type"] == event_type]


def no_input_is_lost_or_doubled(seen):
    sent = Counter((one.accepted["inputId"], one.text) for one in seen.inputs)
    for event_type in ("input_accepted", "message_end"):
        messages = [event["message"] for event in seen.of(event_type) if event["message"]["role"] == "user"]
        logged = Counter((message["inputId"], message["content"][0]["text"]) for message in messages)
        if logged != sent:
            yield f"{event_type}: missing {list(sent - logged)}, extra {list(logged - sent)}"
    texts = {one.accepted["inputId"]: one.text for one in seen.inputs}
    for one in seen.inputs:
        ends = [event for event in seen.of("input_finished") if one.accepted["inputId"] in event["inputIds"]]
        if len(ends) != 1:
            yield f"{one.text!r} finished {len(ends)} times"
        elif one.finished and any(one.finished.get(field) != ends[0].get(field) for field in ("outcome", "text")):
            yield f"the caller was told {one.finished}, and the log has {ends[0]}"
    for end in seen.of("input_finished"):
        tag = texts.get(end["inputIds"][-1], "?").split()[0]
        if end.get("errorCode") != "workers_lost" and end.get("text", "").split()[1:] != [tag]:
            yield f"{tag} did not get its own answer: {end}"


def no_finished_tool_is_repeated(seen):
    begun = defaultdict(list)
    for entry in seen.journal:
        begun[entry["key"]].append(entry)
    ends = seen.of("tool_execution_end")
    if len(ends) != len(seen.of("tool_execution_start")):
        yield f"{len(seen.of('tool_execution_start'))} calls started and {len(ends)} ended"
    for end in ends:
        if end["isError"]:
            continue
        key = end["result"]["content"][0]["text"].split()[1]
        executions = begun.pop(key, [])
        if not executions or any(entry["time"] > end["time"] for entry in executions):
            yield f"the call that ended at seq {end['seq']}, time {end['time']}, ran as {executions}"
        if end["toolName"] == "once" and len(executions) > 1:
            yield f"an at-most-once call ran as {executions}"
    # What is left had its outcome reported as unknown. More keys than that, and a repeat had a key of its own.
    unknown = Counter(end["runId"] for end in ends if end["isError"])
    if strays := Counter(executions[0]["run"] for executions in begun.values()) - unknown:
        yield f"executions that belong to no call, by run: {dict(strays)}"
    if not any(end.get("errorCode") for end in seen.of("input_finished")):
        yield from (f"an at-most-once call ran as {again}" for again in begun.values() if len(again) > 1)


def every_run_settles(seen):
    runs = Counter({event["runId"] for event in seen.events if "runId" in event})
    settled = Counter(event["runId"] for event in seen.of("agent_settled"))
    if runs != settled:
        yield f"unsettled: {list(runs - settled)}, settled twice: {list(settled - runs)}"
    for kind in ("message", "turn", "agent", "compaction"):
        marks = "".join(event["type"][len(kind) + 1] for event in seen.events if event["type"] in _pair(kind))
        if marks != "se" * (len(marks) // 2):
            yield f"{kind}_start and {kind}_end do not alternate"


def each_claim_has_one_writer(seen):
    """The model and the tools sign what they make, so a superseded worker's write shows among its successor's."""
    events, holder, writers = iter(seen.events), None, defaultdict(set)
    for record in (record for commit in seen.commits for record in json.loads(commit)["records"]):
        if record["type"] in ("_claimed", "_released") and record.get("lane", "turn") == "turn":
            holder = record.get("holder")
        elif not record["type"].startswith("_"):
            event = next(events)
            answer = event["type"] == "message_end" and event["message"]["role"] == "assistant"
            if answer or event["type"] == "tool_execution_end":
                writers[holder] |= set(re.findall(r"pid=(\d+)", json.dumps(event)))
    for holder, pids in writers.items():
        if len(pids) > (1 if holder else 0):
            yield f"under the claim {holder}, the processes {sorted(pids)} wrote"


def the_chain_verifies(seen):
    hashes = ["", *map(_hash, seen.commits)]
    for number, commit in enumerate(seen.commits):
        if json.loads(commit)["prev"] != hashes[number]:
            yield f"commit {number + 1} does not follow the one before"
    if [event["seq"] for event in seen.events] != list(range(1, json.loads(seen.commits[-1])["seq"] + 1)):
        yield "the events are not numbered 1, 2, 3 up to the head"


def the_feed_equals_the_log(seen):
    if (first := raw.first_appearances(seen.feed)) != seen.events:
        yield f"the log has {len(seen.events)} events, and the feed has {_runs([event['seq'] for event in first])}"
        return
    hashes = []
    for commit in seen.commits:
        hashes += [_hash(commit)] * (json.loads(commit)["seq"] - len(hashes))
    for message in seen.feed:
        seq = (event := message.json)["seq"]
        if event != seen.events[seq - 1] or message.headers["Turnstream-Hash"] != hashes[seq - 1]:
            yield f"a copy of event {seq} differs from the log, or has another commit's hash"


CHECKS = [
    no_input_is_lost_or_doubled,
    no_finished_tool_is_repeated,
    every_run_settles,
    each_claim_has_one_writer,
    the_chain_verifies,
    the_feed_equals_the_log,
]


def _pair(kind):
    return f"{kind}_start", f"{kind}_end"


def _hash(commit):
    return sha256(commit.encode()).hexdigest()


def _runs(seqs):
    starts = [index for index, seq in enumerate(seqs) if not index or seq != seqs[index - 1] + 1]
    return [f"{seqs[start]}-{seqs[end - 1]}" for start, end in zip(starts, [*starts[1:], len(seqs)], strict=False)]
