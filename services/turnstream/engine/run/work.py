"""What is due in a session, and who holds it. A claim in the log is the fence: only its holder may write results."""

from functools import lru_cache
from hashlib import sha256
from typing import Literal, NamedTuple
from zlib import crc32

from turnstream.engine import notes
from turnstream.engine.state import Lane, PendingHook, State
from turnstream.engine.step import Step
from turnstream.protocol.commands import Status
from turnstream.protocol.events import ApprovalRequested

MAX_LOSSES = 5
"""How many workers may die on a run or a summary, with no progress between, before it fails."""
CHILD_CHECK_MS = 900_000
AT_ONCE = 1
"""A deadline that has always passed."""


class Due(NamedTuple):
    """Work for one of the agent's workers, not before `at_ms`.

    `wait` is no worker's: the run waits for others, or the session has a deadline at `at_ms`. `erase` and `archive` are
    a delete and an archive that have begun.
    """

    lane: Lane | Literal["wait", "erase", "archive"]
    agent: str = ""
    at_ms: int = 0
    tenant_id: str = ""  # Set for work that takes turns with other tenants'.


class Superseded(Exception):
    """The claim that a worker was writing under is no longer its own."""


@lru_cache(maxsize=1024)
def tenant_id(tenant: str) -> str:
    """Stands for a tenant's name, which is any text, in subjects and headers."""
    return sha256(tenant.encode()).hexdigest()[:32]


def due(state: State) -> list[Due]:
    if state.deleted:
        return [Due("erase")]
    if state.archived:
        return [Due("archive")]
    whose = tenant_id(state.tenant) if state.tenant else ""
    found = [turn] if (turn := _due_turn(state, whose)) else []
    if at_ms := deadline_ms(state):
        found = [*(item for item in found if item.lane != "wait"), Due("wait", at_ms=at_ms)]
    if state.summary:
        found.append(
            Due("summary", worker_agent(state) if state.summary.in_run else state.agent, state.summary.retry_at)
        )
    if state.shell:
        found.append(Due("shell", state.agent, tenant_id=whose))
    return found


def due_for(state: State, lane: Lane, agent: str) -> Due | None:
    for item in due(state):
        if item.lane == lane and item.agent == agent:
            return item
    return None


def unclaimed(state: State) -> list[Due]:
    """The work that needs an item in a queue."""
    return [item for item in due(state) if (item.agent or item.at_ms) and item.lane not in state.claims]


def needs_agent(state: State, name: str) -> bool:
    """Whether something is in progress in a session that is this agent's, or that this agent runs in as a guest."""
    named_guest = state.run.agent if state.run and not state.run.guest_token else None
    return bool(state.run or state.summary or state.shell) and name in (state.agent, named_guest)


def waits_for_others(state: State) -> bool:
    """Whether the run can go on only when a caller or a child answers."""
    return _due_turn(state) == Due("wait")


def deadline_ms(state: State) -> int:
    """When the session next needs the api service, whatever its lanes are doing. 0 if it never will by itself."""
    if state.effects:
        return AT_ONCE
    times = [timer.due_at for timer in state.timers.values()]
    if state.run:
        times += [call.wait.expires_at for call in state.run.calls.values() if call.wait and call.wait.expires_at]
    return min(times, default=0)


def next_look_ms(state: State, now_ms: int) -> int:
    """When the api service is to look at the session next.

    That is its deadline, or sooner while it has children, since a child that is lost or damaged cannot say so.
    """
    if not state.children:
        return deadline_ms(state)
    # Each session has fixed times of its own, so that repeated looks leave one reminder, and all do not come at once.
    check_at = now_ms + CHILD_CHECK_MS - (now_ms + crc32(state.session_id.encode())) % CHILD_CHECK_MS
    return min(check_at, deadline_ms(state) or check_at)


def first_look(state: State) -> Due | None:
    """When to look at a session that was imported or restored. It has no reminder, and may have missed a report."""
    at_ms = AT_ONCE if state.children else deadline_ms(state)
    return Due("wait", at_ms=at_ms) if at_ms else None


def ready_hook(state: State) -> PendingHook | None:
    """The advisory hook to fire next.

    Hooks of an agent that answered an earlier run fire last: it may have no worker now, and would hold up the rest.
    """
    if not state.hooks:
        return None
    ready = [
        pending
        for pending in state.hooks
        if {"session_start": True, "run_end": pending.outcome, "session_end": state.closed}[pending.hook]
    ]
    present = [pending for pending in ready if pending.agent in (state.agent, worker_agent(state))]
    return next(iter(present if present or state.run else ready), None)


def worker_agent(state: State) -> str:
    """A guest by value runs on its host's worker."""
    return state.run.agent if state.run and not state.run.guest_token else state.agent


def _due_turn(state: State, whose: str = "") -> Due | None:
    if hook := ready_hook(state):
        return Due("turn", hook.agent, tenant_id=whose)
    run = state.run
    if run and run.abort:
        return Due("turn", worker_agent(state), tenant_id=whose)
    if run and not state.summary:
        if run.suspended:
            return Due("wait")
        if run.calls and run.open_calls and not run.runnable_calls:
            return Due("wait")
        if (permit := state.own_permit) and permit.status in ("asked", "passed"):
            return Due("wait")
        return Due("turn", worker_agent(state), max(run.retry_at, run.start_at), whose)
    # A hook is running. If its worker dies, someone has to release the claim.
    return Due("turn", state.agent, tenant_id=whose) if "turn" in state.claims else None


def status(state: State) -> Status:
    run = state.run
    if state.summary:
        return "compacting"
    if not run:
        return "idle"
    if run.suspended:
        return "awaiting_guest"
    waits = [*(call.wait for call in run.calls.values()), *state.blocking_child_waits]
    if any(isinstance(wait, ApprovalRequested) for wait in waits):
        return "awaiting_approval"
    return "retrying" if run.retry_at else "running"


def claim(step: Step, lane: Lane, agent: str, holder: str) -> None:
    """Claim the lane if it is free and its work is ready."""
    item = due_for(step.state, lane, agent)
    if item and item.at_ms <= step.now_ms and lane not in step.state.claims:
        step.note(notes.Claimed(lane=lane, holder=holder))


def check_claim(state: State, lane: Lane, holder: str) -> None:
    if state.claims.get(lane) != holder:
        raise Superseded


def release(step: Step, lane: Lane, reason: notes.ReleaseReason = "done") -> None:
    if lane in step.state.claims:
        step.note(notes.Released(lane=lane, reason=reason))


def losses(state: State, lane: Lane) -> int:
    """How many workers have died on the lane's work since it last made progress."""
    if lane == "turn" and state.run:
        return state.run.losses
    return state.summary.losses if lane == "summary" and state.summary else 0


def stopping(state: State, lane: Lane) -> bool:
    """Whether the lane's holder has been asked to stop."""
    if lane == "shell":
        return bool(state.shell and state.shell.aborted)
    return lane == "turn" and bool(state.run and state.run.abort)
