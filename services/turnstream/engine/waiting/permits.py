"""How the sessions of a tree share a budget: each asks for a permit before it calls a model.

A permit names the most that the call may use. It travels up the tree in its session's `Progress`. Each session on the
way lets it pass once its own budgets are not all used or held, and then holds that much of them. The topmost session
with a budget grants it. Any of them refuses it if its budget is used up. The report that drops the permit also brings
what the call really used, and so the rest comes back.

A permit is held for one call only. So a child that waits for a person holds nothing, a child is refused only when the
budget is really spent, and the tree passes its budget by at most the last call that was let through.
"""

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.prompt.size import measure
from turnstream.engine.prompt.tokens import estimate
from turnstream.engine.run import budgets
from turnstream.engine.state import NO_USAGE, Child, Limits, Permit, PlannedCall, State, Verdict
from turnstream.engine.step import Step
from turnstream.engine.waiting import effects
from turnstream.protocol.messages import Usage

MAX_HELD = 256
"""How many permits a session lets pass at once. This bounds what it reports to its parent."""


def obtain(step: Step, policy: Policy) -> bool:
    """Whether the run may call its model now. If not, it has asked, and waits until it is answered."""
    state, run = step.state, step.run
    if not state.own_permit:
        limits = budgets.limits_of(state, policy)
        if not (is_charged_to_parent(state, run.origin) or (state.children and limits != Limits())):
            return True
        step.note(notes.PermitAsked(permit=Permit(_plan(step, policy), run.origin, limits)))
        decide(step)
    return bool(state.own_permit and state.own_permit.status == "granted")


def is_charged_to_parent(state: State, origin: str) -> bool:
    """Whether the work belongs to the session's task, and a session above has a budget."""
    return bool(state.task and state.task.shares_budget and origin == state.task_origin)


def for_parent(state: State) -> tuple[PlannedCall, ...]:
    return tuple(
        permit.call for permit in state.permits.values() if permit.holds and is_charged_to_parent(state, permit.origin)
    )


def hear(step: Step, child: Child, planned: tuple[PlannedCall, ...]) -> None:
    """Keep a permit for exactly the calls that the child now reports."""
    known, wanted = step.state.permits, {call.id for call in planned}
    if ended := [key for key, permit in known.items() if permit.child_id == child.id and key not in wanted]:
        step.note(notes.PermitsEnded(ids=ended))
    for call in planned:
        if call.id not in known:
            if not child.wanted:  # Its task is over, so this is work that it left behind, such as a timer's.
                budgets.renew_if_old(step, child.charged_to)
            step.note(notes.PermitAsked(permit=Permit(call, child.charged_to, child.limits or Limits(), child.id)))


def decide(step: Step) -> None:
    """Answer the permits that can be answered, oldest first."""
    state = step.state
    if state.closing or not state.permits:
        return
    held = [permit for permit in state.permits.values() if permit.holds]
    for permit in state.permits.values():
        if permit.status != "asked":
            continue
        if refusal := budgets.refusal(state, permit.origin, permit.limits, priced=permit.call.cost is not None):
            _answer(step, permit, refusal)
        elif len(held) < MAX_HELD and budgets.has_room(state, permit, held):
            held.append(permit)
            if is_charged_to_parent(state, permit.origin):
                step.note(notes.PermitDecided(id=permit.call.id, status="passed"))
            else:
                _answer(step, permit, None)


def receive(step: Step, verdict: Verdict) -> bool:
    """Take in the answer of a session above. Returns whether the run still has that permit."""
    permit = step.state.own_permit
    if not permit or permit.call.id != verdict.permit_id:
        return False
    if permit.status == "passed":
        _answer(step, permit, verdict.refusal)
    return True


def lose_parent(step: Step) -> None:
    """Refuse what waits for a parent that will never answer."""
    for permit in step.state.permits.values():
        if permit.status == "passed":
            _answer(step, permit, "The session whose budget this sub-agent uses is gone. Prompt the sub-agent itself.")


def last_call(state: State) -> Usage:
    """What the run's last model call used. Before a sub-agent's first, what its parent's last one did."""
    if state.run and state.run.answer:
        return state.run.answer.usage
    return (state.task and state.task.parents_call) or NO_USAGE


def _answer(step: Step, permit: Permit, refusal: str | None) -> None:
    step.note(notes.PermitDecided(id=permit.call.id, status="refused" if refusal else "granted", refusal=refusal))
    if permit.child_id:
        effects.owe(step, permit.call.session_id, Verdict(permit.call.id, refusal))


def _plan(step: Step, policy: Policy) -> PlannedCall:
    """The whole prompt and the longest answer. The prompt is an estimate, so no less than the last call is planned."""
    state, last = step.state, last_call(step.state)
    joining = [estimate(item.message) for item in (step.run.prompt, *state.queued) if item]
    prompt_tokens = round(measure(state, policy).total) + sum(joining)
    cost = None
    if policy.rates:
        input_rate, output_rate = policy.rates
        cost = max(prompt_tokens * input_rate + policy.max_tokens * output_rate, last.cost or 0.0)
    tokens = max(prompt_tokens + policy.max_tokens, last.total_tokens)
    return PlannedCall(f"{state.session_id}.{step.mint('p')}", state.session_id, tokens, cost)
