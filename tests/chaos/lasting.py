"""The invariants of waits, timers and sub-agents, checked on the errands' sessions once all are at rest.

Each is given one session, and all that are not deleted by their ids. It yields what broke.
"""


def a_timer_gives_one_input(seen, _sessions):
    inputs = [_text(event["message"]) for event in seen.of("input_accepted")]
    for timer in seen.of("timer_set"):
        fired = [event for event in seen.of("timer_fired") if event["timerId"] == timer["timerId"]]
        if max(len(fired), inputs.count(timer["message"])) > 1 or len(fired) != inputs.count(timer["message"]):
            yield f"{timer['timerId']} fired {len(fired)} times, and gave {inputs.count(timer['message'])} inputs"
        elif fired and fired[0]["time"] < timer["dueAt"]:
            yield f"{timer['timerId']} fired early"


def every_deadline_passes(seen, _sessions):
    fired = [event["timerId"] for event in seen.of("timer_fired")]
    yield from (f"{timer['timerId']} never fired" for timer in seen.of("timer_set") if timer["timerId"] not in fired)


def every_wait_ends_once(seen, _sessions):
    for wait in seen.of("wait_started"):
        ends = [event["reason"] for event in seen.of("wait_ended") if event["waitId"] == wait["waitId"]]
        results = _results(seen, wait["toolCallId"])
        if len(ends) != 1 or len(results) != 1:
            yield f"the wait of {wait['toolCallId']} ended as {ends}, with the results {results}"
        elif ends == ["resolved"] and "childId" not in wait and results != [f"For {wait['waitId']}."]:
            yield f"the wait of {wait['toolCallId']} got another's result: {results}"


def a_call_makes_one_child(seen, sessions):
    for call in _calls_of_children(seen):
        made = _children(seen, call, sessions)
        was_deleted = any("did not finish" in text for text in _results(seen, call["toolCallId"]))
        if len(made) > 1 or not (made or was_deleted):
            yield f"{call['toolCallId']} made {len(made)} children"


def a_childs_answer_comes_once(seen, sessions):
    inputs = [event["message"] for event in seen.of("input_accepted")]
    for call in _calls_of_children(seen):
        for child in _children(seen, call, sessions):
            if call["args"]["background"]:
                heard = [_text(one) for one in inputs if one.get("metadata", {}).get("childId") == child.session_id]
            else:
                heard = _results(seen, call["toolCallId"])
            answers = [event["text"] for event in child.of("input_finished") if event["outcome"] == "completed"]
            if answers and not (len(heard) == 1 and heard[0].endswith(answers[0])):
                yield f"{child.session_id} answered {answers}, and its parent heard {heard}"


def no_child_is_orphaned(seen, sessions):
    if spawned_by := seen.events[0].get("spawnedBy"):
        parent = sessions.get(spawned_by["sessionId"])
        if not (parent and any(seen.session_id in commit for commit in parent.commits)):
            yield f"its parent {spawned_by['sessionId']} is gone, or does not know it"


LASTING_CHECKS = [
    a_timer_gives_one_input,
    every_deadline_passes,
    every_wait_ends_once,
    a_call_makes_one_child,
    a_childs_answer_comes_once,
    no_child_is_orphaned,
]


def _calls_of_children(seen):
    return [event for event in seen.of("tool_execution_start") if event["toolName"] == "helper"]


def _children(seen, call, sessions):
    spawned_by = {"sessionId": seen.session_id, "toolCallId": call["toolCallId"]}
    return [one for one in sessions.values() if one.events[0].get("spawnedBy") == spawned_by]


def _results(seen, call_id):
    return [_text(event["result"]) for event in seen.of("tool_execution_end") if event["toolCallId"] == call_id]


def _text(message):
    return message["content"][0]["text"]
