"""What must hold of the history. Each check yields its violations, and none of them uses the engine."""

import json
from collections import Counter, defaultdict

from tests.simulation import durable, lasting, redaction, tenancy
from tests.simulation.agent import AT_MOST_ONCE, NEED_APPROVAL

TROUBLE_LASTS_S = 8
"""How long after a freeze or a lost message a worker may still be taken for dead, and not know it."""
START_WITHIN_S = 1.0001
"""docs/guarantees.md: a tool starts only this soon after a write that the store accepted under its worker's claim."""


class Log:
    """One session's history, and what it leaves open."""

    def __init__(self, history, session_id):
        self.id, self.commits, self.records = session_id, history.commits(session_id), history.records(session_id)
        self.own = [record for record in self.records if record.commit.writer]
        self.deleted = bool(self.of("session_deleted")) or session_id in history.tombstones
        self.cut_short = self.deleted and not self.of("session_deleted")  # A full store took no last commit.
        self.events = [record for record in self.own if record.is_event]
        self.spawned_by = self.own[0].fields.get("spawnedBy", {})
        self.parent_id = self.spawned_by.get("sessionId")
        self.deadlines = {}
        for record in self.records if not self.deleted else ():
            lasting.follow_deadlines(self.deadlines, record.fields)

    @property
    def answer(self):
        """The end of a child's task, which is its first input."""
        task_id = self.of("input_accepted")[0]["message"]["inputId"]
        return next((one for one in self.of("input_finished") if task_id in one["inputIds"]), None)

    def open(self, beginnings, endings, name_of):
        found = {}
        for fields, _ in self.records:
            if fields["type"] in beginnings:
                found[name_of(fields)] = fields
            elif fields["type"] in endings:
                found.pop(name_of(fields), None)
            elif fields["type"] == "session_forked":
                found = {}
        return [] if self.deleted else list(found.values())

    def of(self, kind):
        return [record.fields for record in self.own if record.type == kind]

    def unfinished(self):
        """The runs, summaries, calls, claims, inputs, waits, children and effects that are open at the end."""
        found, queued = {}, []
        for fields, _ in self.records:
            match fields["type"]:
                case "_run":
                    found["run", fields["id"]] = True
                case "agent_settled":
                    found["run", fields["runId"]] = False
                case "compaction_start" | "rewind_started":
                    found["summary"] = True
                case "compaction_end" | "session_rewound" | "rewind_failed":
                    found["summary"] = False
                case "tool_execution_start" | "tool_execution_end" as kind:
                    found["call", fields["toolCallId"]] = kind.endswith("start")
                case "_claimed" | "_released" as kind:
                    found["claim", fields.get("lane", "turn")] = kind == "_claimed"
                case "_close" | "session_closed" as kind:
                    found["close"] = kind == "_close"
                case "input_accepted":
                    found["input", fields["message"]["inputId"]] = True
                case "input_finished":
                    found |= {("input", one): False for one in fields["inputIds"]}
                case "run_retried":
                    found |= {("input", one): True for one in fields["inputIds"]}
                case "wait_started" | "approval_requested" | "wait_ended" | "approval_resolved" as kind:
                    found["wait", lasting.wait_id(fields)] = kind in ("wait_started", "approval_requested")
                case "_child":
                    found["child", fields["child"]["id"]] = True
                case "_child_removed":
                    found["child", fields["childId"]] = False
                case "_effect":
                    found["effect", fields["effect"]["id"]] = True
                case "_delivered":
                    found |= {("effect", one): False for one in fields["ids"]}
                case "session_imported":  # The original delivers what it owes.
                    found = {what: is_open for what, is_open in found.items() if what[0] != "effect"}
                case "queue_update":
                    queued = fields["inputIds"]
                case "session_forked":
                    found, queued = {}, []
        found |= {("input", one): False for one in queued}
        return [] if self.deleted else [what for what, is_open in found.items() if is_open]


def chains_verify(world, logs):
    for log in logs.values():
        previous = ""
        for number, data in enumerate(log.commits, 1):
            if json.loads(data)["prev"] != previous:
                yield f"{log.id}: the chain of hashes breaks at commit {number}."
            previous = redaction.hash_in_chain(data)
        seqs = [record.fields["seq"] for record in log.records if record.is_event]
        if seqs != list(range(1, len(seqs) + 1)):
            yield f"{log.id}: events are not numbered 1, 2, 3."
        answers = "".join(one.type[8] for one in log.records if one.type in ("message_start", "message_end"))
        if "ee" in answers:
            yield f"{log.id}: a message ended twice."
        if log.of("session_deleted") and log.own[-1].type != "session_deleted":
            yield f"{log.id}: something was logged after the deletion."


def the_catalog_names_streams_that_exist(world, logs):
    """A session whose live stream is gone or empty can never be read again."""
    catalog = world.server.streams["TURNSTREAM_CATALOG"]
    for seq in catalog.matching("turnstream.catalog.session.*"):
        message = catalog.messages[seq]
        session_id, place = message.subject.rpartition(".")[2], json.loads(message.data)
        if "token" in place and f"TURNSTREAM_DELETING_{session_id}" not in world.server.streams:
            stream = world.server.streams.get(f"TURNSTREAM_LOG_{session_id}_{place['generation']}_{place['token']}")
            if not (stream and stream.last_seq):
                yield f"{session_id}: the stream that the catalog names is {'empty' if stream else 'missing'}."


def commands_take_effect_once(world, logs):
    for request in world.requests:
        body, log, replies = request.body, logs.get(request.session_id), request.replies
        name = f"{request.session_id}: {request.command} {body['requestId']}"
        if request.times and world.may_be_forgotten(*request.span):
            replies = []  # A restore may undo what was acknowledged. It still must not take effect twice.
        if request.session_id and not log:
            if replies or not (world.forgotten or request.refusals):
                yield f"{name} was for a session that is missing."
            continue
        if request.command == "create":
            effects = [one for one in logs.values() if one.own[0].fields.get("name") == body["name"]]
            made = [logs.get(reply["sessionId"]) for reply in replies]
            if not all(one and one.own[0].fields.get("key") == body.get("key") for one in made):
                yield f"{name} was answered with a session that is missing, or has another key."
            replies = [reply for reply in replies if reply["created"]]
        elif request.command == "open_memory":  # That no two have one name is checked below, with the keys.
            effects = [True] if all(reply["sessionId"] in logs for reply in replies) else []
        elif request.command == "fork":
            effects = {reply["sessionId"] for reply in replies}
            for fork in map(logs.get, effects):
                if not fork or not _is_fork_of(fork, log):
                    yield f"{name} was answered with a session that does not begin as its parent does."
        elif request.command == "redact":  # It logs nothing where it finds nothing.
            effects = [one for one in log.of("_answered") if one["requestId"] == body["requestId"]] or replies[:1]
        elif request.command == "delete":
            effects = log.of("session_deleted") or [None] * log.cut_short
        elif request.command in ("approve", "resolve"):  # A parent passes its child's on.
            answers = [one for each in logs.values() for one in each.of("_answered")]
            effects = [one for one in answers if one["requestId"] == body["requestId"]]
        elif "message" in body and request.command != "schedule":
            accepted = [one["message"] for one in log.of("input_accepted")]
            effects = [
                one["inputId"]
                for one in accepted
                if one["content"][0]["text"] in (body["message"], body["message"].replace(redaction.SECRET, "gone"))
            ]
            if any(reply["inputId"] not in effects for reply in replies if "inputId" in reply):
                yield f"{name} was answered with an input that is not in the log."
        elif request.command == "append_entry":
            effects = [one for one in log.of("entry_appended") if one["entry"]["data"] == body["data"]]
        else:
            effects = [one for one in log.of("_answered") if one["requestId"] == body["requestId"]]
        if len(effects) > 1 or (replies and not effects):
            yield f"{name} was acknowledged {len(replies)} times and took effect {len(effects)} times."
        existed = log and request.times and world.history.appeared_at[log.id] < request.times[0]
        if existed and not log.deleted and any("no session" in error["message"] for error in request.refusals):
            yield f"{name} was told that the session does not exist."

    asked = Counter(request.session_id for request in world.requests if request.command == "fork")
    made = Counter(one["parent"]["sessionId"] for log in logs.values() for one in log.of("session_forked"))
    if made - asked:
        yield f"There are more forks than were asked for: {made - asked}."
    keys = Counter(one.get("key") for log in logs.values() if not log.deleted for one in log.of("session_created"))
    yield from (f"{count} sessions have the key {key}." for key, count in keys.items() if key and count > 1)


def _is_fork_of(fork, parent):
    point = fork.own[0].fields["parent"]
    inherited, original = ([one.fields for one in log.records if one.is_event] for log in (fork, parent))
    if any(one.type == "redacted" for one in parent.records + fork.records):  # It may have reached only one of them.
        inherited, original = ([(one["type"], one["time"]) for one in events] for events in (inherited, original))
    return point["sessionId"] == parent.id and inherited[: point["seq"]] == original[: point["seq"]]


def one_holder_at_a_time(world, logs):
    for log in logs.values():
        holders, last_commit = {}, None
        for fields, commit in log.records:
            kind, lane = fields["type"], fields.get("lane", "turn")
            if commit is not last_commit:  # A commit is atomic, so a claim that it releases holds to its end.
                entitled, last_commit = dict(holders), commit
            if kind == "session_forked":
                holders = {}
            elif kind == "_claimed":
                if lane in holders:
                    yield f"{log.id}: the {lane} lane was claimed while it was held."
                holders[lane] = entitled[lane] = commit.writer
            elif kind == "_released":
                holders.pop(lane, None)
            elif (lane := _lane_that_writes(fields)) and commit.writer and entitled.get(lane) is not commit.writer:
                yield f"{log.id}: {commit.writer.name} wrote {kind} with no claim."


def no_healthy_worker_is_replaced(world, logs):
    """However slow its tool, and however often its work item is repeated."""
    for log in logs.values():
        claims = {}
        for fields, commit in log.own:
            lane = fields.get("lane", "turn")
            if fields["type"] == "_claimed":
                claims[lane] = commit
            elif fields["type"] == "_released" and fields.get("reason") == "lost":
                holder, since = claims[lane].writer, claims[lane].at - TROUBLE_LASTS_S
                troubles = world.network.troubles + holder.troubles
                if not any(began <= commit.at and since <= ended for began, ended in troubles):
                    yield f"{log.id}: {holder.name} was given up on, though nothing had happened to it."


def _lane_that_writes(fields):
    match fields:
        case {"childId": _}:
            return None
        case {"type": "_begun" | "approval_requested"} | {"type": "tool_execution_end", "durationMs": _}:
            return "turn"
        case {"type": "message_end", "message": {"stopReason": "stop" | "toolUse"}}:
            return "turn"
        case {"type": "compaction_end", "result": _}:
            return "summary"
    return None


def tools_run_when_they_may(world, logs):
    executions = defaultdict(list)
    for effect in world.effects:
        if not world.may_be_forgotten(effect.at - START_WITHIN_S, effect.at):
            executions[effect.session_id, effect.call_id].append(effect)
    for (session_id, call_id), effects in executions.items():
        log, name = logs[session_id], f"{session_id}: {effects[0].name} {call_id}"
        about = [record for record in log.records if record.fields.get("toolCallId") == call_id]
        if effects[0].name in AT_MOST_ONCE and len(effects) > 1:
            yield f"{name} is at-most-once, and ran {len(effects)} times."
        if len({effect.key for effect in effects}) > 1:
            yield f"{name} ran under two idempotency keys."
        if effects[0].name in NEED_APPROVAL:
            asked = [one.fields["approvalId"] for one in about if one.type == "approval_requested"]
            answers = [one.fields for one in log.records if one.type == "approval_resolved"]
            if not any(one["approvalId"] in asked and one["decision"] == "approved" for one in answers):
                yield f"{name} ran with no approval."
        ends = [record.commit.at for record in about if record.type == "tool_execution_end"]
        if len(ends) > 1:
            yield f"{name} ended twice."
        ends = [record.commit.at for record in about if record.type == "wait_started"] or ends
        for effect in effects:
            if ends and ends[0] + START_WITHIN_S < effect.at:
                yield f"{name} ran after its end was logged."
            if not _wrote_just_before(log, effect):
                yield f"{name} began with a claim that had not been confirmed."
    for log in logs.values():
        entries = Counter(one["entry"]["data"] for one in log.of("entry_appended"))
        yield from (f"{log.id}: the entry {data} was appended twice." for data, count in entries.items() if count > 1)
    most = 2 if world.forgotten else 1
    yield from (f"{key} fired {count} times." for key, count in world.hooks_fired.items() if count > most)


def _wrote_just_before(log, effect):
    holder = None
    for fields, commit in log.own:
        if fields["type"] in ("_claimed", "_released") and fields.get("lane", "turn") == "turn":
            holder = commit.writer if fields["type"] == "_claimed" else None
        if commit.writer is holder is effect.process and 0 <= effect.at - commit.at <= START_WITHIN_S:
            return True
    return False


def everything_finishes_once(world, logs):
    for log in logs.values():
        if unfinished := log.unfinished():
            yield f"{log.id}: never finished: {unfinished}."
        finished = [("finished", one) for fields in log.of("input_finished") for one in fields["inputIds"]]
        settled = [("settled", fields["runId"]) for fields in log.of("agent_settled")]
        messages = [fields["message"] for fields in log.of("message_end")]
        delivered = [("delivered", message["inputId"]) for message in messages if message["role"] == "user"]
        retried = [("finished", one) for fields in log.of("run_retried") for one in fields["inputIds"]]
        for (what, name), count in (Counter(finished + settled + delivered) - Counter(retried)).items():
            if count > 1:
                yield f"{log.id}: {name} was {what} {count} times."


def the_feed_is_the_log(world, logs):
    for session_id in world.history.feed.keys() - logs.keys():
        yield f"{session_id} is on the feed, and never existed."
    for log in logs.values():
        # An import that finds its id free also has the events of its export fed.
        fed = [record for record in log.records if record.is_event and record.fields["sessionId"] == log.id]
        events, first_seen = {record.fields["seq"]: record for record in fed}, {}
        redacted = {seq for event in log.of("redacted") for seq in event["seqs"]}
        for message in world.history.feed.get(log.id, ()):
            event = json.loads(message.data)
            record = events.get(event["seq"])
            if log.cut_short and event["type"] == "session_deleted":
                continue
            is_whole = "ref" not in event and event["seq"] not in redacted
            if not record or (record.fields != event if is_whole else record.type != event["type"]):
                yield f"{log.id}: event {event['seq']} on the feed is not the log's."
            elif record.type != "session_deleted":  # It overtakes what is being erased, and names the last hash.
                first_seen.setdefault(event["seq"])
                if message.headers["Turnstream-Hash"] != redaction.hash_in_chain(record.commit.data):
                    yield f"{log.id}: event {event['seq']} on the feed has the wrong hash."
        if list(first_seen) != list(events)[: len(first_seen) if log.deleted else None]:
            yield f"{log.id}: the feed has a gap, is out of order or is short: {len(first_seen)} of {len(events)}."


ALWAYS = (
    chains_verify,
    redaction.rewritten_commits_are_vouched_for,
    the_catalog_names_streams_that_exist,
    one_holder_at_a_time,
    no_healthy_worker_is_replaced,
    tools_run_when_they_may,
    lasting.a_timer_gives_one_input,
    tenancy.max_runs_holds,
    tenancy.turns_are_fair,
)
"""These hold in the midst of faults too."""
CHECKS = (
    *ALWAYS,
    commands_take_effect_once,
    everything_finishes_once,
    the_feed_is_the_log,
    lasting.every_deadline_passes,
    lasting.a_result_reaches_its_call,
    durable.every_replay_goes_the_same_way,
    lasting.a_call_makes_one_child,
    lasting.a_childs_answer_comes_once,
    lasting.no_child_is_orphaned,
    tenancy.each_call_counts_once,
)
