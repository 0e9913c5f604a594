"""The agent loop.

A run rests between commits in one of a few places: before a turn, awaiting the model, awaiting its calls, or handed
to the compaction service. `advance` moves it from any of them to the next, so a worker keeps nothing that a crash
could lose, and any worker can go on from any commit.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.prompt.cut import over_threshold
from turnstream.engine.run import answers, budgets, calls, inputs, outputs, shell, work
from turnstream.engine.run.answers import Failure
from turnstream.engine.run.refused_inputs import drop_refused
from turnstream.engine.state import Input, Lane, PendingHook, State
from turnstream.engine.step import Step
from turnstream.engine.waiting import children, permits, timers, waits
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ToolCall, UserMessage

T = TypeVar("T")


class CallModel(Struct, frozen=True):
    pass


class RunTools(Struct, frozen=True):
    pass


class Screen(Struct, frozen=True):
    """With `call`, the message is the answer of the sub-agent which that call started."""

    message: UserMessage
    call: ToolCall | None = None


class Notify(Struct, frozen=True):
    hook: PendingHook


class FetchGuest(Struct, frozen=True):
    token: str


class ChooseModel(Struct, frozen=True):
    pass


Action = ChooseModel | CallModel | RunTools | Screen | Notify | FetchGuest


def advance(step: Step, agent: str, policy_for: Callable[[State], Policy]) -> Action | None:
    """Return the next action for the worker that holds the turn lane. If there is none, release its claim."""
    state = step.state
    while True:
        _wind_down(step)
        waits.expire(step)
        item = work.due_for(state, "turn", agent)
        if item and (hook := work.ready_hook(state)):
            step.note(notes.HookFired(hook=hook.hook, run_id=hook.run_id))
            return Notify(hook)
        if not item or not state.run or state.summary or item.at_ms > step.now_ms:
            work.release(step, "turn")
            return None
        if action := _move(step, agent, policy_for(state)):
            return action


def decide_and_apply_due(step: Step, decide: Callable[[Step], T]) -> T:
    """Every commit is made this way, so no decision has to remember what follows from it."""
    result = decide(step)
    if not step.closes_stream:
        apply_due(step)
    return result


def apply_due(step: Step) -> None:
    """Write what is due and needs no worker, such as the expiry of a wait or the firing of a timer."""
    shell.finish_unheld(step)
    waits.expire(step)
    if "turn" not in step.state.claims:
        _wind_down(step)
    elif not (step.state.run or step.state.summary):
        _finish_when_idle(step)
    timers.fire_due(step)
    children.dismiss_unwanted(step)
    children.close_all(step)
    permits.decide(step)
    children.report(step)


def give_up_on(step: Step, lane: Lane, holder: str) -> None:
    """Release the claim of a holder that no longer answers."""
    if step.state.claims.get(lane) == holder:
        # A worker of an older version drops a session that begins to use a newer format. That worker has not died.
        outgrown = step.state.format_when_claimed[lane] < step.state.format
        work.release(step, lane, "handover" if outgrown else "lost")


def suspend(step: Step) -> None:
    """Suspend a run whose guest's caller has gone. If every input is answered, nobody would resume it, so it ends."""
    run = step.run
    if run.abort:
        return
    if run.prompt or run.unanswered:
        step.emit(ev.RunSuspended(agent=run.agent))
    else:
        answers.end_loop(step)
        settle(step)


def fail_run(step: Step, error: str, code: ev.FailureCode = "model_error") -> None:
    """Fail the run at whatever point it is, as when the function that gives the agent's instructions raises."""
    run = step.run
    if run.abort:
        return
    _stop(step, error)
    if run.prompt or run.unanswered:
        inputs.finish(step, "failed", error, code)
    elif step.state.queued:  # Left there, it would open run after run that fails in the same way.
        inputs.refuse(step, step.state.queued[0].id, error, code)
    settle(step)


def settle(step: Step) -> None:
    state, run = step.state, step.run
    if not state.summary:
        shell.add_outputs(step)
    aborted = run.abort is not None
    step.emit(ev.AgentSettled(aborted=aborted, outcome="aborted" if aborted else run.outcome))
    # What was queued behind a failure must not wait for a prompt that may never come.
    if state.queued and run.abort in (None, "continue"):
        step.note(notes.RunOpened(id=step.mint("r")))


def _move(step: Step, agent: str, policy: Policy) -> Action | None:
    """Take the run one step further. Returns None if that needs nothing of the worker, so the caller goes on."""
    state, run = step.state, step.run
    if "run_end" in policy.hooks and not any(pending.run_id == run.id for pending in state.hooks):
        step.note(notes.HookDue(hook="run_end", agent=agent))
    if run.losses >= work.MAX_LOSSES:
        error = f"{run.losses} workers in a row died during this run. Look for a tool or hook that kills its process."
        _stop(step, error)
        if run.prompt or run.unanswered:
            inputs.finish(step, "failed", error, "workers_lost")
        elif culprit := inputs.unscreened(state):  # Left queued, it would do the same to the next run.
            inputs.refuse(step, culprit.id, error, "workers_lost")
        settle(step)
    elif run.guest_token and run.guest_token != policy.guest_token:
        return FetchGuest(run.guest_token)
    elif run.interrupted:
        step.emit(ev.RunResumed())
        calls.fail_interrupted(step)
        if run.phase == "answering":
            answers.abandon_interrupted(step, policy)
    elif run.phase == "answering":
        return CallModel()
    elif run.phase == "answered":
        if run.open_calls:
            return RunTools()
        calls.end_turn(step)
    elif run.answer_is_final and run.unanswered and not state.steering:
        inputs.finish(step, "completed")
    elif waiting := _to_screen(state, policy):
        return Screen(waiting.message, waiting.call)
    elif policy.awaits_choice:
        return ChooseModel()
    else:
        _between_turns(step, policy)
    return None


def _to_screen(state: State, policy: Policy) -> Input | None:
    if "user_prompt_submit" in policy.hooks:
        return inputs.unscreened(state)
    if "post_tool_use" not in policy.hooks:
        return None
    assert state.run
    return next((item for item in (state.run.prompt, *state.queued) if item and item.call and not item.screened), None)


def _between_turns(step: Step, policy: Policy) -> None:
    state, run = step.state, step.run
    healthy = run.outcome == "completed"
    goes_on = run.prompt or run.unanswered or (healthy and state.queued)
    if not goes_on:
        answers.end_loop(step)
    limit = _limit_reached(state, policy)
    if healthy and not limit and over_threshold(state, policy):
        if permits.obtain(step, policy):
            step.emit(ev.CompactionStart(reason="threshold"))
    elif not goes_on:
        settle(step)
    elif run.answer_is_final and (limit or run.all_turns >= policy.max_turns):
        # The run has reached a limit, but its inputs have their answer. What is queued gets a run of its own.
        inputs.finish(step, "completed")
        answers.end_loop(step)
        settle(step)
    elif limit or permits.obtain(step, policy):
        _start_turn(step, policy, limit)


def _start_turn(step: Step, policy: Policy, limit: Failure | None) -> None:
    if step.run.phase == "outside":
        step.emit(ev.AgentStart())
    step.emit(ev.TurnStart())
    if not (limit and step.run.unanswered):
        inputs.deliver(step, policy)
    answers.begin(step, policy.api, policy.model, policy.agent_version)
    if failure := limit or (Failure("final", policy.fault) if policy.fault else None):
        answers.fail(step, policy, failure)


def _limit_reached(state: State, policy: Policy) -> Failure | None:
    assert state.run
    if no_output := outputs.given_up(state.run):
        return Failure("final", no_output)
    if state.run.turns >= policy.max_turns:
        error = f"Stopped after {policy.max_turns} turns with no final answer. Prompt again, or raise max_turns."
        return Failure("final", error, code="turn_limit")
    overspent = budgets.exceeded(state, policy)
    return Failure("final", overspent, code="budget_exceeded") if overspent else None


def _wind_down(step: Step) -> None:
    """Carry out a requested abort, and whatever waited for the session to be idle."""
    state, run = step.state, step.state.run
    drop_refused(step)
    if run and run.abort:
        _stop(step, "Aborted.")
        inputs.finish(step, "completed" if run.answer_is_final else "aborted")
        if run.abort == "clear" and state.queued:
            inputs.clear(step)
        settle(step)
    if not (state.run or state.summary):
        _finish_when_idle(step)


def _finish_when_idle(step: Step) -> None:
    state = step.state
    shell.add_outputs(step)
    if state.closing and not (state.closed or state.shell):
        if state.queued:
            inputs.clear(step)
        step.emit(ev.SessionClosed())


def _stop(step: Step, reason: str) -> None:
    """Close whatever the run has open, so that the history stays valid."""
    run = step.run
    if run.phase == "answered":
        assert run.answer
        waits.abort_all(step)
        calls.fail_all(step, f"{reason} The call did not finish.")
        calls.end_turn(step)
        step.emit(ev.TurnStart())
        answers.begin(step, run.answer.api, run.answer.model, run.answer.agent_version)
    if run.phase == "answering":
        answers.abandon(step, reason)
    answers.end_loop(step)
    answers.end_retries(step, reason)
