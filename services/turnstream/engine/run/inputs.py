"""An input's life: accepted, perhaps queued and screened, delivered once, and finished once."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.run import previews, uploads
from turnstream.engine.state import NO_USAGE, Input, State
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_QUEUED_BYTES, MAX_QUEUED_INPUTS
from turnstream.protocol.messages import Citation, File, ImageContent, Incomplete, Message, Usage, UserMessage
from turnstream.protocol.wire import clip

QUEUE_TEXT_CHARS = 200_000
"""The texts of a queue that holds more are shown shortened."""

# A `queue_update` repeats all that waits, so each input would cost more than the one before. These keep that flat.
SHORT_QUEUE = 10
"""When more inputs wait, an update has only a preview of each text."""
LONG_QUEUE = 100
"""When more wait, a further one gets no update of its own, and an update has no text for those at the back."""
PREVIEW_CHARS = 200

MAX_REPEATED_CHARS = 256 * 1024
"""Of the data of one message's files and images."""


def has_room(state: State, message: UserMessage) -> bool:
    others = [item for item in state.queued if item.id != message.input_id]  # An edit replaces its own.
    waiting = (*others, Input.queued(message))
    return len(waiting) <= MAX_QUEUED_INPUTS and sum([item.size_bytes for item in waiting]) <= MAX_QUEUED_BYTES


def check_room(state: State, message: UserMessage) -> None:
    if not has_room(state, message):
        raise CommandError(
            "too_large",
            f"The queues hold at most {MAX_QUEUED_INPUTS:,} inputs and {MAX_QUEUED_BYTES:,} bytes. "
            "Wait for the agent to catch up, or send clear_queue.",
        )


def accept(step: Step, message: UserMessage, queue: ev.Queue) -> None:
    """Start a run with a message that no caller sent, or queue it if one is in progress."""
    if step.state.run:
        enqueue(step, message, queue)
    else:
        step.note(notes.RunOpened(id=step.mint("r")))
        step.emit(ev.InputAccepted(message=message))


def enqueue(
    step: Step, message: UserMessage, queue: ev.Queue, stored: Sequence[uploads.Upload] = ()
) -> ev.InputAccepted:
    accepted = step.emit(ev.InputAccepted(message=message, queue=queue))
    uploads.write(step, message, stored)
    if len(step.state.queued) <= LONG_QUEUE:
        update_queues(step, without=[])
    return accepted


def queue_texts(queue: Sequence[Input]) -> list[str]:
    texts = [item.message.text for item in queue]
    if sum(map(len, texts)) <= QUEUE_TEXT_CHARS:
        return texts
    return [clip(text, QUEUE_TEXT_CHARS // len(texts)) for text in texts]


def clear(step: Step, only: Collection[str] | None = None) -> replies.Cleared:
    state, chosen = step.state, None if only is None else set(only)
    steering, follow_up = (
        [item for item in queue if chosen is None or item.id in chosen] for queue in (state.steering, state.follow_up)
    )
    cleared = [item.id for item in steering + follow_up]
    update_queues(step, without=cleared)
    for item in steering + follow_up:
        uploads.withdraw(step, item.message)
    if cleared:
        _finish(step, cleared, "cleared", min(item.message.timestamp for item in steering + follow_up))
    return replies.Cleared(steering=queue_texts(steering), follow_up=queue_texts(follow_up))


def unscreened(state: State) -> Input | None:
    prompt = (state.run.prompt,) if state.run and state.run.prompt else ()
    return next((item for item in prompt + state.queued if not item.screened), None)


def screened(step: Step, message: UserMessage, verdict: UserMessage | str) -> None:
    """Take in what the hooks made of an input: the message to deliver, or why it is blocked."""
    if not any(item and item.message == message for item in (step.run.prompt, *step.state.queued)):
        return  # It was cleared or edited while the hooks ran.
    if isinstance(verdict, UserMessage):
        uploads.withdraw(step, message, kept=verdict.files or ())
        step.note(notes.Screened(message=verdict))
    else:
        uploads.withdraw(step, message)
        refuse(step, message.input_id, verdict, "blocked")


def refuse(step: Step, input_id: str, error: str, code: ev.FailureCode) -> None:
    """Fail an input that has not joined the conversation."""
    queued = next((item for item in step.state.queued if item.id == input_id), None)
    refused = queued or (step.state.run.prompt if step.state.run else None)
    if queued:
        update_queues(step, without=[input_id])
    _finish(step, [input_id], "failed", refused.message.timestamp if refused else step.now_ms, error=error, code=code)


def deliver(step: Step, policy: Policy) -> None:
    """Add to the conversation what is to join this turn."""
    state, run = step.state, step.run
    if run.prompt:
        _add_input(step, policy, run.prompt.message)
    if state.steering:
        joining = state.steering if policy.steering_mode == "all" else state.steering[:1]
    elif not run.unanswered:
        joining = state.follow_up if policy.follow_up_mode == "all" else state.follow_up[:1]
    else:
        return
    # Subscribers expect each removal just before its message. Only a long queue has one update for the lot.
    for group in [joining] if joining and len(state.queued) > LONG_QUEUE else [(item,) for item in joining]:
        update_queues(step, without=[item.id for item in group])
        for item in group:
            _add_input(step, policy, item.message)


def _add_input(step: Step, policy: Policy, message: UserMessage) -> None:
    step.emit(ev.MessageStart(message=as_repeated(message)))
    step.emit(ev.MessageEnd(message=previews.as_delivered(step.state, policy, message)))


def add_message(step: Step, message: Message) -> None:
    step.emit(ev.MessageStart(message=message))
    step.emit(ev.MessageEnd(message=message))


def as_repeated(message: Message) -> Message:
    """For the events that only repeat a message. Large attachments are in `input_accepted` and `message_end` alone."""
    if not isinstance(message, UserMessage):
        return message
    files, images = message.files or [], [block for block in message.content if isinstance(block, ImageContent)]
    if sum([len(file.data) for file in files]) + sum([len(image.data) for image in images]) <= MAX_REPEATED_CHARS:
        return message
    return replace(
        message,
        content=[replace(block, data="") if isinstance(block, ImageContent) else block for block in message.content],
        files=[File(data="", mime_type=file.mime_type, name=file.name, path=file.path) for file in files] or None,
    )


def finish(step: Step, outcome: ev.Outcome, error: str | None = None, code: ev.FailureCode | None = None) -> None:
    """Finish the inputs that the run is working on, if there are any."""
    run = step.run
    if input_ids := [run.prompt.id] if run.prompt else list(run.unanswered):
        text = run.answer.text if run.answer and outcome == "completed" else None
        output = run.output if outcome == "completed" else None
        citations = list(dict.fromkeys(run.answer.citations)) if run.answer and outcome == "completed" else None
        incomplete = run.answer.incomplete if run.answer and not run.prompt and outcome != "aborted" else None
        _finish(
            step,
            input_ids,
            outcome,
            run.prompt.message.timestamp if run.prompt else run.asked_at,
            agent_version=run.answer.agent_version if run.answer and not run.prompt else None,
            incomplete=incomplete,
            citations=citations,
            usage=run.input_usage,
            text=text,
            output=output,
            error=error,
            code=code,
        )


def _finish(
    step: Step,
    input_ids: list[str],
    outcome: ev.Outcome,
    accepted_at: int,
    *,
    agent_version: str | None = None,
    usage: Usage = NO_USAGE,
    text: str | None = None,
    output: object = None,
    incomplete: Incomplete | None = None,
    citations: list[Citation] | None = None,
    error: str | None = None,
    code: ev.FailureCode | None = None,
) -> None:
    step.emit(
        ev.InputFinished(
            input_ids=input_ids,
            outcome=outcome,
            usage=usage,
            text=text,
            output=output,
            incomplete=incomplete,
            citations=citations or None,
            error_message=error,
            error_code=code,
            key=step.state.key,
            metadata=step.state.metadata,
            tenant=step.state.tenant,
            agent=step.state.run.agent if step.state.run else step.state.agent,
            agent_version=agent_version,
            duration_ms=max(0, step.now_ms - accepted_at),  # The clocks of two processes may differ.
        )
    )


def update_queues(step: Step, without: list[str]) -> None:
    gone = set(without)
    steering = [item for item in step.state.steering if item.id not in gone]
    follow_up = [item for item in step.state.follow_up if item.id not in gone]
    input_ids = [item.id for item in steering + follow_up]
    shown = queue_texts if len(input_ids) <= SHORT_QUEUE else _previews
    step.emit(ev.QueueUpdate(steering=shown(steering), follow_up=shown(follow_up), input_ids=input_ids))


def _previews(queue: Sequence[Input]) -> list[str]:
    """A preview does not depend on the length of the queue, so the log stores it once."""
    return [clip(item.message.text, PREVIEW_CHARS) for item in queue[:LONG_QUEUE]] + ["…"] * (len(queue) - LONG_QUEUE)
