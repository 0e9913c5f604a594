"""A message that a session sends itself later. It fires in the commit that accepts its input, and so exactly once."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.run import budgets, inputs
from turnstream.engine.step import Step
from turnstream.engine.validation import unix_ms
from turnstream.engine.waiting import pace, questions
from turnstream.engine.waiting.cron import UnknownZone, next_tick_ms, plain_line
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_DELAY_S, MAX_TIMERS
from turnstream.protocol.messages import TextContent, UserMessage

TRY_AGAIN_MS = 60_000


def schedule(step: Step, command: cmd.Schedule, *, by_tool: bool) -> replies.Scheduled:
    """The runs of a timer that a tool sets descend from the tool's run."""
    if command.timer_id not in step.state.timers and len(step.state.timers) >= MAX_TIMERS:
        raise CommandError(
            "too_large", f"A session may have {MAX_TIMERS} timers. Unschedule one, or use its `timerId`."
        )
    wanted = timer_for(command, step.now_ms)
    due_at = max(wanted.due_at, pace.add_link(step) if by_tool else 0)
    if due_at > wanted.due_at:
        step.emit(ev.ChainSlowed(until=due_at, timer_id=wanted.timer_id))
    timer = _set(step, wanted, due_at, step.run.origin if by_tool else None)
    return replies.Scheduled(seq=timer.seq, due_at=timer.due_at)


def timer_for(command: cmd.Schedule, now_ms: int) -> ev.TimerSet:
    return ev.TimerSet(
        timer_id=command.timer_id,
        due_at=_first_due_ms(command, now_ms),
        message=command.message,
        cron=command.cron and plain_line(command.cron),
        timezone=command.timezone,
        cancel_on_input=command.cancel_on_input,
        actor=command.actor,
        metadata=command.metadata,
    )


def cancel(step: Step, timer_id: str, reason: ev.CancelReason) -> None:
    if timer_id in step.state.timers:
        step.emit(ev.TimerCancelled(timer_id=timer_id, reason=reason))


def cancel_on_input(step: Step) -> None:
    for timer in step.state.timers.values():
        if timer.cancel_on_input:
            cancel(step, timer.timer_id, "input")


def cancel_all(step: Step) -> None:
    for timer_id in step.state.timers:
        cancel(step, timer_id, "closed")


def fire_due(step: Step) -> None:
    # An abort decides what becomes of the queues, so a timer lets it finish first.
    if not step.state.timers or (step.state.run and step.state.run.abort):
        return
    for timer in sorted(step.state.timers.values(), key=lambda timer: timer.due_at):
        if timer.due_at <= step.now_ms:
            _fire(step, timer)


def _fire(step: Step, timer: ev.TimerSet) -> None:
    state, origin = step.state, step.state.timer_origins.get(timer.timer_id)
    try:
        next_tick = timer.cron and next_tick_ms(timer.cron, timer.timezone, step.now_ms)
    except UnknownZone:  # The host that set the timer knows its zone, and may be the next to look.
        _set(step, timer, step.now_ms + TRY_AGAIN_MS, origin)
        return
    message = UserMessage(
        content=[TextContent(text=timer.message)],
        input_id=step.mint("i"),
        actor=timer.actor,
        metadata=timer.metadata,
        timestamp=step.now_ms,
    )
    # Ticks that come while the last one still waits in its queue count as that one.
    last_tick = state.last_ticks.get(timer.timer_id, "")
    still_queued = timer.cron and any(item.id == last_tick for item in state.queued)
    if still_queued and not state.run:  # An abort left it there, and no run would come to take it.
        inputs.clear(step, only=[last_tick])
        still_queued = False
    if not (still_queued or inputs.has_room(state, message)):
        _set(step, timer, step.now_ms + TRY_AGAIN_MS, origin)
        return
    if not still_queued:
        if origin:
            budgets.renew_if_old(step, origin)
        step.emit(ev.TimerFired(timer_id=timer.timer_id, input_id=message.input_id))
        asked = questions.are_open(state)
        questions.end_for_timer(step, timer)
        inputs.accept(step, message, "steer" if asked else "followUp")
    if next_tick:
        _set(step, timer, next_tick, origin)


def _set(step: Step, timer: ev.TimerSet, due_at: int, origin: str | None) -> ev.TimerSet:
    timer = step.emit(replace(timer, due_at=due_at, session_id="", run_id=None))
    if origin:
        step.note(notes.TimerCaused(timer_id=timer.timer_id, origin=origin))
    return timer


def _first_due_ms(command: cmd.Schedule, now_ms: int) -> int:
    if command.cron is not None:
        return next_tick_ms(plain_line(command.cron), command.timezone, now_ms)
    if command.at is None:
        return now_ms + round((command.after_s or 0) * 1000)
    at_ms = unix_ms(command.at, "at")
    if at_ms > now_ms + MAX_DELAY_S * 1000:
        raise CommandError("invalid_request", "`at` is more than ten years away. Give Unix milliseconds.")
    return max(at_ms, 1)  # A time in the past is due at once, and 0 stands for no deadline.
