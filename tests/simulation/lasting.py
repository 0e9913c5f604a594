"""What must hold of the work that outlasts a call: waits, timers and sub-agents. Each check yields its violations."""

from collections import Counter

from tests.simulation.jetstream import EPOCH_S

LATE_S = 15
"""How long a deadline may go unnoticed in a time without faults."""
DID_NOT_FINISH = "The sub-agent did not finish."


def a_timer_gives_one_input(world, logs):
    for log in logs.values():
        timers, fired, texts = {}, {}, {}
        for fields, _ in log.records:
            match fields:
                case {"type": "timer_set", "timerId": name}:
                    timers[name] = fields
                case {"type": "timer_cancelled", "timerId": name}:
                    timers.pop(name, None)
                case {"type": "timer_fired", "timerId": name}:
                    if not (timer := timers.pop(name, None)) or fields["time"] < timer["dueAt"]:
                        yield f"{log.id}: the timer {name} fired, and was not due."
                    else:
                        fired[fields["inputId"]] = timer
                case {"type": "input_accepted", "message": message} if _text(message).startswith("timer-"):
                    texts[message["inputId"]] = _text(message)
                case {"type": "session_forked"}:
                    timers = {}
        if texts != {input_id: timer["message"] for input_id, timer in fired.items()}:
            yield f"{log.id}: the timers that fired are {list(fired)}, and their inputs are {texts}."
        counts = Counter(timer["message"] for timer in fired.values() if "cron" not in timer)
        yield from (f"{log.id}: {text} gave {count} inputs." for text, count in counts.items() if count > 1)


def every_deadline_passes(world, logs):
    for log in logs.values():
        deadlines, appeared_at = {}, world.history.appeared_at[log.id]
        for fields, commit in log.records:
            before = dict(deadlines)
            follow_deadlines(deadlines, fields)
            for name, due_s in before.items() if commit.writer else ():
                if deadlines.get(name) != due_s and _is_late(world, max(due_s, appeared_at), commit.at):
                    yield f"{log.id}: the deadline of {name} passed {commit.at - due_s:.0f} s late."
        for name, due_s in log.deadlines.items():
            if _is_late(world, max(due_s, appeared_at), world.loop.now):
                yield f"{log.id}: the deadline of {name} never passed."


def follow_deadlines(deadlines, fields):
    """Keep `deadlines` up to date with a record. They are in the world's time. A child's are the child's own."""
    match fields:
        case {"type": "timer_set", "timerId": name, "dueAt": at_ms}:
            deadlines[name] = at_ms / 1000 - EPOCH_S
        case {"type": "wait_started" | "approval_requested", "expiresAt": at_ms} if "childId" not in fields:
            deadlines[wait_id(fields)] = at_ms / 1000 - EPOCH_S
        case {"type": "timer_fired" | "timer_cancelled", "timerId": name}:
            deadlines.pop(name, None)
        case {"type": "wait_ended" | "approval_resolved"}:
            deadlines.pop(wait_id(fields), None)
        case {"type": "session_forked" | "session_deleted"}:
            deadlines.clear()


def wait_id(fields):
    return fields.get("waitId") or fields["approvalId"]


def _is_late(world, due_s, passed_s):
    calm_since = due_s
    for began, ended in sorted(world.disturbances()) if passed_s - due_s > LATE_S else ():
        if min(began, passed_s) - calm_since > LATE_S:
            return True
        calm_since = max(calm_since, ended)
    return passed_s - calm_since > LATE_S


def a_result_reaches_its_call(world, logs):
    started = {one["waitId"]: (log, one) for log in logs.values() for one in log.of("wait_started") if _is_own(one)}
    for request in world.requests:
        if request.command != "resolve" or not request.replies or request.body["waitId"] not in started:
            continue
        log, wait = started[request.body["waitId"]]
        ends = [one for one in log.of("tool_execution_end") if one["toolCallId"] == wait["toolCallId"]]
        # An abort may come before the hooks have seen the result, and a copy that was imported has the same wait.
        differs = any(not end["isError"] and _text(end["result"]) != request.body["content"] for end in ends)
        if differs and request.session_id in (log.id, log.parent_id) and not world.may_be_forgotten(*request.span):
            yield f"{log.id}: {request.body} was acknowledged, and the call ended as {ends}."


def _is_own(wait):
    return "childId" not in wait


def a_call_makes_one_child(world, logs):
    calls = Counter(tuple(log.spawned_by.values()) for log in logs.values() if log.spawned_by)
    yield from (f"The call {call} made {count} children." for call, count in calls.items() if count > 1)
    for log in logs.values():
        for child in _children(log):
            if child["id"] not in logs and not log.deleted:
                yield f"{log.id}: the call {child['callId']} made no child."


def a_childs_answer_comes_once(world, logs):
    for log in logs.values():
        dismissed = [one["childId"] for one in log.of("_child_dismissed")]
        inputs = [one["message"] for one in log.of("input_accepted")]
        for child in _children(log) if not log.cut_short else ():
            name, own_log = f"{log.id}: the answer of {child['id']}", logs.get(child["id"])
            heard = [_text(one) for one in inputs if one.get("metadata", {}).get("childId") == child["id"]]
            # A result that the hooks have to see is noted first, and an abort may come before they have.
            noted = [one["resolution"] for one in log.of("_resolved") if one["toolCallId"] == child["callId"]]
            ends = [one for one in log.of("tool_execution_end") if one["toolCallId"] == child["callId"]]
            results = [one["result"] for one in noted or ends]
            heard += [_text(one) for one in results if "waitId" in child and one.get("details")]
            if len(heard) != (child["id"] not in dismissed):
                yield f"{name} came {len(heard)} times."
            elif heard and own_log:
                answer = own_log.answer or {}
                as_given = answer.get("outcome") == "completed" and heard[0].endswith(answer["text"])
                as_failed = DID_NOT_FINISH in heard[0] and (own_log.deleted or answer.get("outcome") != "completed")
                if not (as_given or as_failed) or not (answer or own_log.deleted):
                    yield f"{name} was {answer}, and came as {heard[0]!r}."


def no_child_is_orphaned(world, logs):
    for log in logs.values():
        if not log.spawned_by or log.deleted:
            continue
        parent = logs.get(log.parent_id)
        if not parent or parent.deleted or log.id not in [child["id"] for child in _children(parent)]:
            yield f"{log.id} is a child of {log.parent_id}, which is gone or does not know it."
            continue
        if log.id in [one["childId"] for one in parent.of("_child_dismissed")]:
            owed = [one["effect"] for one in parent.of("_effect") if one["effect"]["target"] == log.id]
            aborts = [effect["id"] for effect in owed if effect["body"].get("name") == "abort"]
            if not any(one["requestId"] in aborts for one in log.of("_answered")):
                yield f"{log.id} was not told that its parent had given up on it."


def _children(log):
    return [one["child"] for one in log.of("_child")]


def _text(message):
    return message["content"][0]["text"]
