"""The session as a whole, and who holds its work."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import entry_of, on, remember, run_of
from turnstream.engine.state import (
    PendingHook,
    Remembered,
    State,
)
from turnstream.protocol import events as ev
from turnstream.protocol.messages import UserMessage


@on
def _created(state: State, record: ev.SessionCreated) -> None:
    state.session_id, state.created_at = record.session_id, record.time
    state.agent, state.name, state.key, state.metadata = record.agent, record.name, record.key, record.metadata
    state.spawned_by, state.tenant = record.spawned_by, record.tenant
    state.instructions, state.memory = record.instructions, record.memory


@on
def _message_imported(state: State, record: ev.MessageImported) -> None:
    state.context.append(replace(entry_of(record), unscreened=isinstance(record.message, UserMessage)))


@on
def _history_screened(state: State, record: notes.HistoryScreened) -> None:
    changed = {entry.seq: entry for entry in record.changed}
    for index, entry in enumerate(state.context):
        if entry.unscreened and entry.seq <= record.until:
            state.context[index] = replace(changed.get(entry.seq, entry), unscreened=False)


@on
def _forked(state: State, record: ev.SessionForked) -> None:
    state.session_id, state.created_at, state.parent = record.session_id, record.time, record.parent
    state.key = state.run = state.summary = None
    state.steering = state.follow_up = state.shell_outputs = state.hooks = ()
    state.claims, state.requests = {}, {}
    state.closing = state.closed = state.archived = False
    state.timers, state.last_ticks, state.children, state.child_waits = {}, {}, {}, {}
    state.background_calls = {}
    _cut_ties(state)


@on
def _imported(state: State, record: ev.SessionImported) -> None:
    if record.session_id != state.session_id:
        state.key = state.key if state.memory else None
        _cut_ties(state)
    state.session_id, state.archived, state.imported_at = record.session_id, False, record.time


def _cut_ties(state: State) -> None:
    """A copy under a new id leaves the original its parent, its children and what it has spent."""
    state.spent = {}
    state.spawned_by = state.task = None
    state.effects = state.child_ids = ()
    state.children_closed = 0
    state.ended_waits = {wait_id: ended for wait_id, ended in state.ended_waits.items() if not ended.child_id}


@on
def _renamed(state: State, record: ev.SessionInfoChanged) -> None:
    state.name = record.name


@on
def _thinking_level_changed(state: State, record: ev.ThinkingLevelChanged) -> None:
    state.thinking_level = record.level


@on
def _model_changed(state: State, record: ev.ModelChanged) -> None:
    state.model = record.model


@on
def _instructions_changed(state: State, record: ev.InstructionsChanged) -> None:
    state.instructions = record.instructions


@on
def _metadata_changed(state: State, record: ev.MetadataChanged) -> None:
    state.metadata = record.metadata


@on
def _agent_changed(state: State, record: ev.AgentChanged) -> None:
    if (failed := state.failed_run) and failed.agent == state.agent and not failed.guest_token:
        state.failed_run = replace(failed, agent=record.agent)  # So `retry` can hand a failed run to another agent.
    state.agent = record.agent


@on
def _close_requested(state: State, record: notes.CloseRequested) -> None:
    state.closing = True


@on
def _closed(state: State, record: ev.SessionClosed) -> None:
    state.closed = True


@on
def _deleted(state: State, record: ev.SessionDeleted) -> None:
    state.deleted = record


@on
def _redacted(state: State, record: ev.Redacted) -> None:
    state.redactions += (record.seq,)


@on
def _archived(state: State, record: notes.Archived) -> None:
    state.archived, state.held_until = True, record.held_until


@on
def _woken(state: State, record: notes.Woken) -> None:
    state.archived = False


@on
def _answered(state: State, record: notes.Answered) -> None:
    state.requests = remember(state.requests, record.request_id, Remembered(record.digest, record.reply))


@on
def _claimed(state: State, record: notes.Claimed) -> None:
    state.claims = state.claims | {record.lane: record.holder}
    state.format_when_claimed = state.format_when_claimed | {record.lane: state.format}
    if record.lane == "shell" and state.shell:
        state.shell = replace(state.shell, begun=True)


@on
def _released(state: State, record: notes.Released) -> None:
    state.claims = {lane: holder for lane, holder in state.claims.items() if lane != record.lane}
    if record.lane == "turn" and state.run and record.reason != "done":
        state.run.interrupted = True
        state.run.losses += record.reason == "lost"
    if record.lane == "summary" and state.summary:
        state.summary.losses += record.reason == "lost"


@on
def _guarded(state: State, record: notes.Guarded) -> None:
    state.guarded = True


@on
def _hook_due(state: State, record: notes.HookDue) -> None:
    run_id = run_of(state).id if record.hook == "run_end" else None
    state.hooks += (PendingHook(record.hook, record.agent, run_id),)


@on
def _hook_fired(state: State, record: notes.HookFired) -> None:
    state.hooks = tuple(due for due in state.hooks if (due.hook, due.run_id) != (record.hook, record.run_id))
