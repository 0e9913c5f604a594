"""Sub-agents, as their parent sees them: each is a session of its own, which was given one task.

A parent follows a child by its `Progress`, which says how things stand and not what has changed. So it does no harm
to hear one twice, and one that was missed is made up for by the next.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold import fingerprint
from turnstream.engine.policy import Policy
from turnstream.engine.run import budgets, calls, files, inputs
from turnstream.engine.state import NO_USAGE, Child, Limits, PlannedCall, Report, Spawn, State, Task, wait_id_of
from turnstream.engine.step import Step
from turnstream.engine.waiting import child_files, effects, pace, permits, timers, waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.limits import MAX_CHILD_DEPTH, MAX_CHILDREN, MAX_SHOWN_CHILD_WAITS, MAX_WORKING_CHILDREN
from turnstream.protocol.messages import INCOMPLETE_WORDS, TextContent, Usage, UserMessage
from turnstream.protocol.tools import Defer
from turnstream.protocol.wire import JsonObject, encode

IMPORT_GRACE_MS = 600_000
"""After an import, a child that does not exist may be the next file to be imported."""
CLOSED_AT_ONCE = 64
UNFINISHED = "The sub-agent did not finish."


class Progress(Struct, frozen=True):
    """How a child's task stands at its event `seq`.

    The last three fields are for a child that shares a budget. `planned` are the model calls that its tree wants to
    make or is making. `lingers` says that its task has left work behind. They may change with no event, and so they
    have a `revision`.
    """

    seq: int
    usage: Usage = NO_USAGE
    open: tuple[ev.ApprovalRequested | ev.WaitStarted, ...] = ()
    ended: tuple[ev.ApprovalResolved | ev.WaitEnded, ...] = ()
    answer: ev.InputFinished | None = None
    planned: tuple[PlannedCall, ...] = ()
    lingers: bool = False
    revision: int = 0


def spawn(
    step: Step,
    call_id: str,
    args: JsonObject,
    policy: Policy,
    traceparent: str | None,
    given: child_files.Given = child_files.NOTHING_GIVEN,
) -> None:
    """Carry out a call of a sub-agent's tool, which has that agent's name."""
    state, call = step.state, step.run.calls[call_id]
    if step.run.abort:
        return
    if refusal := _refusal(state):
        calls.fail(step, call_id, f"Not run: {refusal} Do the task yourself.")
        return
    if overspent := budgets.exceeded(state, policy):
        calls.fail(step, call_id, f"Not run. {overspent}")
        return
    child_id = f"{call.name[:40]}-{fingerprint([state.session_id, call.idempotency_key])}"
    # A child's first answer is all that its parent gets. So until then, its own children do not run in the background.
    background = bool(args.get("background")) and not (state.task and not state.task.answer)
    wait_id = None if background else waits.id_for(call)
    run, limits = step.run, budgets.limits_of(state, policy)
    child = Child(
        child_id, call.name, call_id, run.id, state.seq, wait_id, origin=run.follows, returns_files=policy.workspace
    )
    task = Task(depth=_depth(state) + 1, unattended=run.unattended, start_at=pace.add_link(step) if background else 0)
    if limits != Limits() or permits.is_charged_to_parent(state, run.origin):
        child = replace(child, limits=limits)
        task = replace(task, shares_budget=True, parents_call=permits.last_call(state))
    step.note(notes.ChildAdded(child=child))
    if task.start_at:
        step.emit(ev.ChainSlowed(until=task.start_at, child_id=child_id))
    files.keep(step, given.contents)
    prompt = child_files.told_of(args["task"], given.files)
    effects.owe(step, child_id, Spawn(call.name, prompt, call_id, task, traceparent, given.files))
    if background:
        text = f"Started in the background, as session {child_id}. Its answer will come in a later message."
        result = waits.text_resolution(text, details={"childId": child_id}).result
        calls.end(step, call_id, result, is_error=False, ran_with=args)
    else:
        waits.start(step, call_id, "agent", args, Defer(), policy, child_id)


def progress_of(state: State) -> Progress:
    """What this sub-agent has to tell its parent."""
    assert state.task
    for_people = [
        wait for wait in waits.open_events(state) if isinstance(wait, ev.ApprovalRequested) or wait.kind == "question"
    ]
    return Progress(
        seq=state.seq,
        usage=state.usage,
        open=tuple(sorted(for_people, key=lambda wait: wait.seq)[:MAX_SHOWN_CHILD_WAITS]),
        ended=state.task.ended_waits,
        answer=state.task.answer,
        planned=permits.for_parent(state),
        lingers=state.task.shares_budget and state.task_origin in state.origins_going_on,
        revision=state.revision,
    )


def withheld(progress: Progress) -> Progress:
    """The progress of a child whose words may not be stored in its parent. The parent does not wait for more."""
    reason = "What it said did not pass the before_log hook."
    answer = ev.InputFinished(input_ids=[], outcome="failed", usage=NO_USAGE, error_message=reason)
    return replace(progress, open=(), ended=(), answer=answer)


def report(step: Step) -> None:
    """Have the parent told of what this step did to the session's task, if it did anything."""
    state = step.state
    if state.spawned_by and state.task and state.task.has_news:
        effects.owe(step, state.spawned_by.session_id, Report())


def hear(
    step: Step,
    child_id: str,
    progress: Progress,
    returned: child_files.Returned = child_files.NOTHING_RETURNED,
    *,
    reported: bool,
) -> None:
    """Take in a child's progress.

    `reported` is false when the parent looked the child up by itself. Then nothing is written unless a wait has begun
    or ended, or the child has answered.
    """
    child = step.state.children.get(child_id)
    if not child:
        return
    # A child that was imported from an earlier export than its parent may answer at a `seq` that was heard before.
    ends = progress.answer and (child.wanted or not progress.lingers)
    if (progress.revision, progress.seq) <= (child.heard_revision, child.heard_seq) and not ends:
        return
    before = len(step.records)
    _mirror(step, child, progress if child.wanted and not progress.answer else replace(progress, open=()))
    permits.hear(step, child, progress.planned)
    if reported or ends or len(step.records) > before:
        step.note(
            notes.ChildHeard(child_id=child_id, seq=progress.seq, total=progress.usage, revision=progress.revision)
        )
    if ends and (answer := progress.answer):
        step.note(notes.ChildLingers(child_id=child_id) if progress.lingers else notes.ChildRemoved(child_id=child_id))
        failed = answer.outcome != "completed"
        reason = f"It failed: {answer.error_message}" if answer.outcome == "failed" else "It was stopped."
        text = _told(answer) if answer.output is None else encode(answer.output).decode()
        text += child_files.take_back(step, child, returned) if child.wanted and not failed else ""
        _finish(step, child, f"{UNFINISHED} {reason}" if failed else text, failed)


def _told(answer: ev.InputFinished) -> str:
    """A child's answer in words, with what its parent would otherwise not know of it."""
    lines = [answer.text or ""]
    lines += dict.fromkeys(
        f"[Source: {one.url or one.title}]" for one in answer.citations or () if one.url or one.title
    )
    if answer.incomplete:
        lines.append(f"[{INCOMPLETE_WORDS[answer.incomplete]}]")
    return "\n".join(lines)


def lose(step: Step, child_id: str, reason: str) -> None:
    """Give the parent an error in place of the answer of a child that will never give one."""
    if child := step.state.children.get(child_id):
        _mirror(step, child, Progress(0))
        step.note(notes.ChildRemoved(child_id=child_id))
        _finish(step, child, f"{UNFINISHED} {reason}", failed=True)


def miss(step: Step, child_id: str) -> None:
    """Give up on a child whose session does not exist, unless it has yet to be made or imported."""
    state = step.state
    if (
        not any(effect.target == child_id for effect in state.effects)
        and step.now_ms > state.imported_at + IMPORT_GRACE_MS
    ):
        lose(step, child_id, "Its session is missing.")


def dismiss(step: Step, unwanted: Callable[[Child], bool]) -> None:
    """Abort these children. Their answers are no longer taken, but what they have used is still counted."""
    for child in step.state.children.values():
        if child.wanted and unwanted(child):
            _mirror(step, child, Progress(0))
            step.note(notes.ChildDismissed(child_id=child.id))
            effects.owe_command(step, child.id, cmd.Abort(queue="clear"))


def dismiss_unwanted(step: Step) -> None:
    """Abort each child whose call no longer waits or was undone by a rewind, and all if the parent is closing."""
    state = step.state

    def unwanted(child: Child) -> bool:
        undone = any(to_seq < child.seq < rewound_at for rewound_at, to_seq in state.rewinds[-1:])
        return state.closing or undone or bool(child.wait_id and not waits.find(state, child.wait_id))

    dismiss(step, unwanted)


def close_all(step: Step) -> None:
    """Close every child of a closing session, a few at a time. One that has answered may still have timers."""
    state = step.state
    if not state.closing or any(effects.is_command(effect, "close") for effect in state.effects):
        return
    for child_id in state.child_ids[state.children_closed :][:CLOSED_AT_ONCE]:
        effects.owe_command(step, child_id, cmd.Close())


def route(state: State, command: cmd.Command) -> tuple[str, cmd.Command] | None:
    """If the command answers a child's approval or question: that child, and what to send it instead.

    Only the child takes the answer, so that two answers, one in each session, cannot both count. A wait that the parent
    shows as aborted is not passed on: its child may not have heard of the abort, and would take the answer.
    """
    if not isinstance(command, cmd.Approve | cmd.Resolve):
        return None
    wait_id = command.approval_id if isinstance(command, cmd.Approve) else command.wait_id
    ended = state.ended_waits.get(wait_id)
    mirrored = state.child_waits.get(wait_id) or (ended if ended and ended.outcome != "aborted" else None)
    return (mirrored.child_id, replace(command, expected_seq=None)) if mirrored and mirrored.child_id else None


def _refusal(state: State) -> str | None:
    if _depth(state) >= MAX_CHILD_DEPTH:
        return f"sub-agents nest at most {MAX_CHILD_DEPTH} deep."
    if sum([child.wanted for child in state.children.values()]) >= MAX_WORKING_CHILDREN:
        return f"at most {MAX_WORKING_CHILDREN} sub-agents of a session work at once."
    return f"a session may have {MAX_CHILDREN:,} sub-agents." if len(state.child_ids) >= MAX_CHILDREN else None


def _depth(state: State) -> int:
    return state.task.depth if state.task else 0


def _mirror(step: Step, child: Child, progress: Progress) -> None:
    """Make the parent show exactly the child's open approvals and questions, under the call that made the child."""
    still_open = {wait_id_of(wait): wait for wait in progress.open}
    endings = {wait_id_of(ending): ending for ending in progress.ended}
    for wait_id, wait in step.state.child_waits.items():
        if wait.child_id == child.id and wait_id not in still_open:
            ending = endings.get(wait_id) or (
                ev.WaitEnded(wait_id=wait_id, reason="aborted")
                if isinstance(wait, ev.WaitStarted)
                else ev.ApprovalResolved(approval_id=wait_id, decision="aborted")
            )
            step.emit(replace(ending, session_id="", run_id=None, child_id=child.id))
            if isinstance(ending, ev.WaitEnded) and ending.reason == "resolved" and not ending.timer_id:
                timers.cancel_on_input(step)  # The user has replied.
    for wait_id, wait in still_open.items():
        # A question that has ended here is still open in the child while the answer is on its way.
        if wait_id not in step.state.child_waits and not _is_being_answered(step.state, wait):
            step.emit(replace(wait, session_id="", run_id=None, child_id=child.id, tool_call_id=child.call_id))


def _is_being_answered(state: State, wait: ev.ApprovalRequested | ev.WaitStarted) -> bool:
    return isinstance(wait, ev.WaitStarted) and wait.wait_id in state.ended_waits


def _finish(step: Step, child: Child, text: str, failed: bool) -> None:
    if not child.wanted:
        return
    if not child.wait_id:
        heading = f"[The sub-agent {child.agent}, which worked in the background as session {child.id}, reports:]"
        message = UserMessage(
            content=[TextContent(text=f"{heading}\n{text}")],
            input_id=step.mint("i"),
            metadata={"childId": child.id},
            timestamp=step.now_ms,
        )
        step.note(notes.InputCaused(input_id=message.input_id, origin=child.charged_to))
        inputs.accept(step, message, "followUp")
    elif call := waits.find(step.state, child.wait_id):
        waits.give_result(step, call, waits.text_resolution(text, is_error=failed, details={"childId": child.id}))
