"""How a log begins, by creation, a sub-agent's call, a fork or an import, and how it ends, by deletion."""

from turnstream.engine import notes
from turnstream.engine.commands.imported.history import History
from turnstream.engine.policy import GUARDS
from turnstream.engine.run import work
from turnstream.engine.state import Hook, Spawn, State
from turnstream.engine.step import Step
from turnstream.engine.waiting import child_files, children
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import TextContent, UserMessage
from turnstream.protocol.replies import AgentInfo


class InUse(Exception):
    """Retention has to leave the session alone."""


def create(step: Step, session_id: str, command: cmd.Create, host: AgentInfo, history: History | None = None) -> None:
    history = history or History(command)
    step.emit(
        ev.SessionCreated(
            session_id=session_id,
            agent=command.agent,
            name=command.name or None,
            key=command.key,
            instructions=history.instructions or None,
            metadata=command.metadata,
            tenant=command.tenant,
        )
    )
    for message in history.stamped(step.now_ms, lambda: step.mint("i")):
        step.emit(ev.MessageImported(message=message))
    _start_under(step, host)


def spawn(step: Step, session_id: str, effect: Spawn, parent: State, host: AgentInfo) -> None:
    """Make a sub-agent's session and give it its task, in one commit, so that no child is ever without one."""
    spawned_by = ev.SpawnedBy(session_id=parent.session_id, tool_call_id=effect.call_id)
    step.emit(
        ev.SessionCreated(
            session_id=session_id,
            agent=effect.agent,
            metadata=parent.metadata,
            spawned_by=spawned_by,
            tenant=parent.tenant,
        )
    )
    _start_under(step, host)
    step.note(notes.TaskGiven(task=effect.task))
    child_files.receive(step, effect.files, parent)
    step.note(notes.RunOpened(id=step.mint("r"), traceparent=effect.traceparent))
    task = UserMessage(content=[TextContent(text=effect.prompt)], input_id=step.mint("i"), timestamp=step.now_ms)
    step.emit(ev.InputAccepted(message=task))


def fork(step: Step, session_id: str, parent_id: str, host: AgentInfo | None) -> None:
    """Make the step, which begins at a boundary of the parent, the first of a fork.

    The parent is named by the caller: at a point that the parent itself inherited, the state has an ancestor's id.
    """
    step.emit(ev.SessionForked(session_id=session_id, parent=ev.SessionPoint(session_id=parent_id, seq=step.state.seq)))
    _start_under(step, host)


def vouch_again(step: Step, later: ev.Redacted, seq: int, last_whole: int) -> None:
    """A fork at `seq` inherits commits that were rewritten, but not the `later` event that vouches for them."""
    seqs, commits = (
        [one for one in later.seqs if one <= seq],
        [one for one in later.commits if one.number <= last_whole],
    )
    if seqs or commits:
        step.emit(ev.Redacted(seqs=seqs, commits=commits, actor=later.actor, reason=later.reason))


def adopt(step: Step, session_id: str) -> None:
    """Make the step, which begins at the end of an exported log, the first of its import."""
    source = ev.SessionPoint(session_id=step.state.session_id, seq=step.state.seq)
    step.emit(ev.SessionImported(session_id=session_id, source=source))
    for lane in step.state.claims:
        work.release(step, lane, "handover")
    if session_id != source.session_id:
        for child_id in step.state.children:
            children.lose(step, child_id, f"It works for {source.session_id}, of which this session is a copy.")


def archive(step: Step) -> None:
    """Close the session's stream, unless a worker has or will have a use for it."""
    at_rest = all(item.lane == "wait" and not 0 < item.at_ms <= step.now_ms for item in work.due(step.state))
    if at_rest and not step.state.claims:
        step.note(notes.Archived())


def check_unused(state: State, since_ms: int) -> None:
    """Raise unless nothing has happened in the session since then, and nothing is still to happen."""
    is_expecting = state.run or state.summary or state.shell or state.timers or state.children or state.effects
    if is_expecting or state.updated_at >= since_ms:
        raise InUse


def delete(step: Step, head_hash: str) -> None:
    """End the log for good. `head_hash` is that of its last commit so far."""
    step.emit(ev.SessionDeleted(head=step.state.seq, hash=head_hash))


def mark_guarded(step: Step) -> None:
    if not step.state.guarded:
        step.note(notes.Guarded())


def _start_under(step: Step, host: AgentInfo | None) -> None:
    if host and GUARDS.intersection(host.hooks):
        mark_guarded(step)
    schedule_hook(step, "session_start", host)


def schedule_hook(step: Step, hook: Hook, host: AgentInfo | None) -> None:
    """Have a worker fire an advisory hook, if the session's agent has it."""
    if host and hook in host.hooks:
        step.note(notes.HookDue(hook=hook, agent=host.name))
