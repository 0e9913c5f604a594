"""The tenants of a trial, and their invariants. Each check yields what broke."""

import json
from collections import Counter

LIMITED, FREE, UNPAID = "limited", "free", "unpaid"
MAX_RUNS = 2
LIMITS = {LIMITED: {"maxRuns": MAX_RUNS}, UNPAID: {"monthlyCost": 0}}
OF_CALLERS = (LIMITED, None, LIMITED, FREE)
"""The limited tenant deletes no session, so that its logs account for all that it has spent."""


def tenant_of(seen):
    return seen.events[0].get("tenant")


def a_session_keeps_its_tenant(sessions, asked_for, listed):
    """`asked_for` is each session's tenant as its creator gave it, and `listed` is what each search found."""
    for session_id, seen in sessions.items():
        tenant = tenant_of(seen)
        if asked_for.get(session_id, tenant) != tenant:
            yield f"{session_id} was made for {asked_for[session_id]}, and belongs to {tenant}"
        for child_id in {event["childId"] for event in seen.events if "childId" in event} & sessions.keys():
            if tenant_of(sessions[child_id]) != tenant:
                yield f"{child_id} has not inherited the tenant {tenant}"
    for tenant, found in listed.items():
        if wrong := set(found) ^ {session_id for session_id, seen in sessions.items() if tenant_of(seen) == tenant}:
            yield f"the search for {tenant} is wrong about {sorted(wrong)}"


def each_call_is_counted_once(counted, logged):
    """Both are input tokens by tenant. A deleted session has spent what no log shows."""
    if counted[LIMITED] != logged[LIMITED] or counted[FREE] < logged[FREE]:
        yield f"the totals are {dict(counted)}, and the logs have {dict(logged)}"


def a_cap_of_nothing_buys_nothing(sessions):
    for session_id, seen in sessions.items():
        answers = [event["message"] for event in seen.of("message_end") if event["message"]["role"] == "assistant"]
        if tenant_of(seen) == UNPAID and any(answer["content"] for answer in answers):
            yield f"{session_id} got an answer"


def max_runs_holds(sessions, is_calm):
    """It always holds for one worker. Workers that have lost sight of each other may together pass it."""
    stretches = [one for seen in sessions.values() if tenant_of(seen) == LIMITED for one in _stretches(seen)]
    for _, at_ms, _ in stretches:
        at_work = Counter(worker for worker, from_ms, until_ms in stretches if from_ms <= at_ms < until_ms)
        if max(at_work.values(), default=0) > MAX_RUNS or (at_work.total() > MAX_RUNS and is_calm(at_ms)):
            yield f"at {at_ms}, the runs at work were {dict(at_work)}"
            return


def _stretches(seen):
    """Each claim's worker, with the times of its first commit and of its last that is known to be its own."""
    found, is_held = [], False
    for commit in map(json.loads, seen.commits):
        for record in commit["records"]:
            if record["type"] in ("_claimed", "_released") and record.get("lane", "turn") == "turn":
                if is_held := record["type"] == "_claimed":
                    found.append([record["holder"].rpartition(".")[0], commit["time"], commit["time"]])
            elif is_held and record["type"] in ("turn_start", "agent_settled"):
                found[-1][2], is_held = commit["time"], record["type"] == "turn_start"
    return found
