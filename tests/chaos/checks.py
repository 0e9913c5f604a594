"""The invariants, checked against the callers' records, the tools' journal and the raw feed. Each yields what broke."""

import json
import re
from collections import Counter, defaultdict
from hashlib import sha256
from typing import NamedTuple

from tests.store import raw

START_WITHIN_MS = 1_001
"""docs/guarantees.md: a tool starts only this soon after a write under its worker's claim. Times are rounded down."""
_NOT_ONE_LINE = re.compile(r"Traceback \(most|never retrieved|never awaited|Task was destroyed|Exception ignored")


class Evidence(NamedTuple):
    """All that is known of one session."""

    events: list
    commits: list
    feed: list
    inputs: list
    journal: list
    forgotten: object
    files: dict
    """What a read of each version gave, by the `seq` of its `file_written`: the text, or the refusal."""

    @property
    def session_id(self):
        return self.events[0]["sessionId"]

    def of(self, event_type):
        return [event for event in self.events if event["type"] == event_type]

    def may_be_forgotten(self, entry):
        """Whether a restore may have removed the records that led to this execution of a tool."""
        checked_ms = entry.get("checked", entry["time"])
        return self.forgotten.overlaps(checked_ms - START_WITHIN_MS, checked_ms)


def no_input_is_lost_or_doubled(seen):
    """A restore may lose an input that was accepted after its backup, or leave one queued. It may double none."""
    accepted, delivered = _user_messages(seen, "input_accepted"), _user_messages(seen, "message_end")
    if strays := {text for _, text in accepted + delivered} - {one.text for one in seen.inputs}:
        yield f"nobody sent {strays}"
    for one in seen.inputs:
        ids, deliveries = ([name for name, text in found if text == one.text] for found in (accepted, delivered))
        ends = [event for event in seen.of("input_finished") if set(ids) & set(event["inputIds"])]
        story = f"{one.text!r} was accepted as {ids}, delivered as {deliveries}, and finished {len(ends)} times"
        if len(ids) > 1 or len(ends) > 1 or deliveries not in ([], ids):
            yield story
        elif one.accepted and not seen.forgotten.overlaps(one.sent_ms, one.accepted_ms):
            undisturbed = not seen.forgotten.overlaps(one.sent_ms, one.over_ms)
            if ids != [one.accepted["inputId"]] or (undisturbed and not (deliveries and ends)):
                yield f"{story}, and the caller was told {one.accepted}"
            elif (
                undisturbed and one.finished and any(one.finished.get(x) != ends[0].get(x) for x in ("outcome", "text"))
            ):
                yield f"the caller was told {one.finished}, and the log has {ends[0]}"
    for end in seen.of("input_finished"):
        tag = dict(accepted).get(end["inputIds"][-1], "?").split()[0]
        if end.get("errorCode") != "workers_lost" and end.get("text", "").split()[1:] != [tag]:
            yield f"{tag} did not get its own answer: {end}"


def no_finished_tool_is_repeated(seen):
    begun, ever = defaultdict(list), {entry["key"] for entry in seen.journal}
    for entry in seen.journal:
        if not seen.may_be_forgotten(entry):
            begun[entry["key"]].append(entry)
    ends = seen.of("tool_execution_end")
    if len(ends) != len(seen.of("tool_execution_start")):
        yield f"{len(seen.of('tool_execution_start'))} calls started and {len(ends)} ended"
    for end in ends:
        if end["isError"]:
            continue
        key = end["result"]["content"][0]["text"].split()[1]
        executions = begun.pop(key, [])
        last_ms = max((entry.get("checked", entry["time"]) for entry in executions), default=0)
        if key not in ever or last_ms > end["time"] + START_WITHIN_MS:
            yield f"the call that ended at seq {end['seq']}, time {end['time']}, ran as {executions}"
        if end["toolName"] == "once" and len(executions) > 1:
            yield f"an at-most-once call ran as {executions}"
    # What is left had its outcome reported as unknown. More keys than that, and a repeat had a key of its own.
    unknown = Counter(end["runId"] for end in ends if end["isError"])
    if strays := Counter(executions[0]["run"] for executions in begun.values()) - unknown:
        yield f"executions that belong to no call, by run: {dict(strays)}"
    if not any(end.get("errorCode") for end in seen.of("input_finished")):
        yield from (f"an at-most-once call ran as {again}" for again in begun.values() if len(again) > 1)


def a_tool_starts_under_a_fresh_claim(seen):
    written_ms, holder = defaultdict(list), None
    for commit in map(json.loads, seen.commits):
        for record in commit["records"]:
            if record["type"] in ("_claimed", "_released") and record.get("lane", "turn") == "turn":
                holder = record.get("holder")
        written_ms[holder].append(commit["time"])
    for entry in seen.journal:
        if "checked" not in entry:
            yield f"no check of the claim came just before {entry}"
        elif not seen.may_be_forgotten(entry) and not any(
            0 <= entry["checked"] - at_ms <= START_WITHIN_MS for at_ms in written_ms[entry["holder"]]
        ):
            yield f"no write under the claim came just before {entry}"


def files_agree_with_results(seen):
    """A result is signed by its process, so a file from another execution of the same call has another hash."""
    ends = [end for end in seen.of("tool_execution_end") if end["toolName"] == "nested" and not end["isError"]]
    results = [(end["seq"] - 1, _hash(end["result"]["content"][0]["text"])) for end in ends]
    written = [(event["seq"], event["hash"]) for event in seen.of("file_written") if "toolCallId" in event]
    if written != results:
        yield f"the files are {written}, and the results {results}"


def every_file_can_be_read(seen):
    paths = Counter(event["path"] for event in seen.of("file_written"))
    for one in seen.inputs:
        must_be_there = one.redacted and not seen.forgotten.overlaps(one.sent_ms, one.over_ms)
        if paths[one.path] > 1 or (must_be_there and not paths[one.path]):
            yield f"{one.path} was written {paths[one.path]} times"
    for event in seen.of("file_written"):
        if _hash(read := seen.files[event["seq"]]) != event["hash"]:
            yield f"{event['path']} reads as {read!r}, which is not what event {event['seq']} wrote"


def what_was_redacted_is_gone(seen):
    stored = "".join([*seen.commits, *seen.files.values(), *(message.data.decode() for message in seen.feed)])
    for one in seen.inputs:
        if one.redacted and one.card in stored and not seen.forgotten.overlaps(one.sent_ms, one.over_ms):
            yield f"{one.card} is still in the log, in a file or on the feed"
    vouched = {one["number"]: one["now"] for event in seen.of("redacted") for one in event["commits"]}
    if vouched != {n: _hash(commit) for n, commit in enumerate(seen.commits, 1) if "was" in json.loads(commit)}:
        yield "the rewritten commits are not those that the log vouches for"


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
    hashes = ["", *map(_hash_in_chain, seen.commits)]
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
        hashes += [_hash_in_chain(commit)] * (json.loads(commit)["seq"] - len(hashes))
    for message in seen.feed:
        seq = (event := message.json)["seq"]
        if event != seen.events[seq - 1] or message.headers["Turnstream-Hash"] != hashes[seq - 1]:
            yield f"a copy of event {seq} differs from the log, or has another commit's hash"


def logs_have_no_tracebacks(logs):
    """Every fault of a trial is one that the services expect."""
    for log in logs:
        text = log.read_text(errors="replace")
        if found := list(_NOT_ONE_LINE.finditer(text)):
            start = text.rfind("\n", 0, max(0, found[0].start() - 1)) + 1
            yield f"{log.name} has {len(found)} tracebacks or the like. The first:\n{text[start : start + 1_500]}"


CHECKS = [every_run_settles, the_chain_verifies, the_feed_equals_the_log]
"""Of every session."""
CONVERSATION_CHECKS = [
    no_input_is_lost_or_doubled,
    no_finished_tool_is_repeated,
    files_agree_with_results,
    every_file_can_be_read,
    what_was_redacted_is_gone,
    a_tool_starts_under_a_fresh_claim,
    each_claim_has_one_writer,
]


def _user_messages(seen, event_type):
    messages = [event["message"] for event in seen.of(event_type) if event["message"]["role"] == "user"]
    return [(message["inputId"], message["content"][0]["text"]) for message in messages]


def _pair(kind):
    return f"{kind}_start", f"{kind}_end"


def _hash(commit):
    return sha256(commit.encode()).hexdigest()


def _hash_in_chain(commit):
    return json.loads(commit).get("was") or _hash(commit)


def _runs(seqs):
    starts = [index for index, seq in enumerate(seqs) if not index or seq != seqs[index - 1] + 1]
    return [f"{seqs[start]}-{seqs[end - 1]}" for start, end in zip(starts, [*starts[1:], len(seqs)], strict=False)]
