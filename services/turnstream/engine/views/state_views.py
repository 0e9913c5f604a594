"""A state as callers see it."""

from msgspec.structs import replace

from turnstream.engine.run.inputs import queue_texts
from turnstream.engine.run.work import status
from turnstream.engine.state import State
from turnstream.engine.waiting import waits
from turnstream.protocol.events import ApprovalRequested, WaitStarted
from turnstream.protocol.messages import ThinkingLevel
from turnstream.protocol.replies import PartialAnswer, SessionInfo, SessionState


def session_state(
    state: State, commit_hash: str, default_level: ThinkingLevel | None, partial: PartialAnswer | None
) -> SessionState:
    run = state.run
    streaming = run and run.phase == "answering" and partial and partial.after == run.answer_seq
    # An imported one was logged under the original's id, where an answer would reach the original's call.
    open_waits = [replace(wait, session_id=state.session_id) for wait in waits.open_events(state)]
    return SessionState(
        session_id=state.session_id,
        agent=state.agent,
        seq=state.seq,
        hash=commit_hash,
        status=status(state),
        closed=state.closed,
        steering=queue_texts(state.steering),
        follow_up=queue_texts(state.follow_up),
        input_ids=[item.id for item in state.queued],
        pending_approvals=[wait for wait in open_waits if isinstance(wait, ApprovalRequested)],
        waits=[wait for wait in open_waits if isinstance(wait, WaitStarted)],
        timers=[replace(timer, session_id=state.session_id) for timer in state.timers.values()],
        usage=state.usage,
        boundary=state.at_boundary,
        run_id=run.id if run else None,
        partial=partial if streaming else None,
        name=state.name,
        key=state.key,
        metadata=state.metadata,
        tenant=state.tenant,
        parent=state.parent,
        spawned_by=state.spawned_by,
        model=state.model,
        instructions=state.instructions,
        thinking_level=state.thinking_level or default_level,
        withheld=list(state.withheld) or None,
        failure=state.failed_run.failure if state.failed_run and not run else None,
    )


def session_info(state: State, *, archived: bool) -> SessionInfo:
    return SessionInfo(
        session_id=state.session_id,
        agent=state.agent,
        head=state.seq,
        status=status(state),
        closed=state.closed,
        archived=archived,
        created_at=state.created_at,
        updated_at=state.updated_at,
        name=state.name,
        key=state.key,
        metadata=state.metadata,
        tenant=state.tenant,
        parent=state.parent,
        spawned_by=state.spawned_by,
        memory=state.memory,
        last_outcome=state.last_outcome,
        next_timer_at=min((timer.due_at for timer in state.timers.values()), default=None),
        waiting_for=list(
            dict.fromkeys(wait.kind for wait in waits.open_events(state) if isinstance(wait, WaitStarted))
        ),
    )


def unreadable_session(session_id: str, agent: str, reason: str) -> SessionInfo:
    """Released clients need every field, so those that are unknown have the values of an empty session."""
    return replace(session_info(State(session_id, agent), archived=False), unreadable=reason)
