"""The commands that bring a session an input, or make it take one up again."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.run import inputs, uploads, work
from turnstream.engine.step import Step
from turnstream.engine.validation import directs, needs_own_run
from turnstream.engine.waiting import questions, timers, waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import Content, ImageContent, TextContent, UserMessage
from turnstream.protocol.page_context import with_page_context
from turnstream.protocol.wire import Wire

_Input = cmd.Prompt | cmd.Steer | cmd.FollowUp


def prompt(
    step: Step,
    command: cmd.Prompt,
    agent: replies.AgentInfo | None,
    traceparent: str | None,
    stored: Sequence[uploads.Upload],
) -> replies.Accepted:
    """`agent` is the hosted agent that would answer. `stored` are the command's files, if that has a workspace."""
    if command.tools:
        _check_client_tools(command.tools, agent)
    if agent and agent.client_tools:
        command = replace(command, message=with_page_context(command.message, command.metadata))
    if step.state.run:
        _offer_tools(step, command)
        if questions.are_open(step.state) and needs_own_run(command):
            raise CommandError(
                "busy",
                "The run waits for the answer to a question. To give it, leave out `agent`, `guest`, `model`, "
                "`thinkingLevel`, `outputSchema` and `instructions`, which hold for a new run. Or abort.",
            )
        if not (command.streaming_behavior or questions.are_open(step.state)):
            raise CommandError("busy", "A run is in progress. Wait for it, abort it, or set `streamingBehavior`.")
        queued = enqueue(step, command, command.streaming_behavior or "steer", stored)
        return replies.Accepted(input_id=queued.input_id, run_id=step.run.id, seq=queued.seq, disposition="queued")
    message = _user_message(step, command, stored)
    step.note(notes.RunOpened(id=step.mint("r"), traceparent=traceparent))
    _note_who_answers(step, command)
    _offer_tools(step, command)
    accepted = step.emit(
        ev.InputAccepted(
            message=message, output_schema=command.output_schema, instructions=command.instructions or None
        )
    )
    uploads.write(step, message, stored)
    timers.cancel_on_input(step)
    return replies.Accepted(input_id=message.input_id, run_id=step.run.id, seq=accepted.seq, disposition="started")


def enqueue(step: Step, command: _Input, queue: ev.Queue, stored: Sequence[uploads.Upload]) -> replies.Queued:
    """Queue a caller's message. If a question is open, the message answers it, and joins as a steer."""
    message, asking = _user_message(step, command, stored), questions.are_open(step.state)
    inputs.check_room(step.state, message)
    accepted = inputs.enqueue(step, message, "steer" if asking else queue, stored)
    questions.answer(step, uploads.for_child(command, message) if stored and command.files else command)
    timers.cancel_on_input(step)
    return replies.Queued(input_id=message.input_id, seq=accepted.seq)


def resolve(step: Step, command: cmd.Resolve, hooks: list[str]) -> None:
    """End a wait. The answer to a question is the user's reply, so it cancels timers just as a message does."""
    call = waits.find(step.state, command.wait_id)
    is_reply = call in waits.questions(step.state)
    waits.resolve(step, command, hooks)
    if is_reply:
        timers.cancel_on_input(step)


def resume(step: Step, command: cmd.ResumePending) -> Wire:
    state, run = step.state, step.state.run
    input_id = run and next(
        iter([run.prompt.id] if run.prompt else run.unanswered or [i.id for i in state.queued]), None
    )
    if not run or not input_id:
        return replies.NothingPending()
    if run.suspended and not (command.agent or command.guest):
        raise CommandError(
            "invalid_request", f"The run waits for its guest {run.agent!r}. Supply it, name a hosted agent, or abort."
        )
    # A run that waits for a retry, a summary or an approval is healthy, but a guest's caller may have left unnoticed.
    if "turn" not in state.claims and not run.abort and (run.guest_token or work.status(state) == "running"):
        _note_who_answers(step, command)
    return replies.Resumed(pending=True, input_id=input_id, run_id=run.id, seq=state.seq, disposition="started")


def retry(step: Step, traceparent: str | None) -> replies.Accepted:
    """Open a run that takes up the inputs of the last one, which failed. All that it did is still in the context."""
    state, failed = step.state, step.state.failed_run
    if state.run or state.summary:
        raise CommandError(
            "conflict", f"The session is {work.status(state)}. Only a run that has failed can be retried."
        )
    if not failed:
        raise CommandError("conflict", "The last run did not fail, so there is nothing to retry. Send a prompt.")
    input_ids = [failed.prompt.id] if failed.prompt else list(failed.unanswered)
    step.note(notes.RunOpened(id=step.mint("r"), traceparent=traceparent))
    retried = step.emit(ev.RunRetried(failed_run_id=failed.id, input_ids=input_ids))
    return replies.Accepted(input_id=input_ids[0], run_id=step.run.id, seq=retried.seq, disposition="started")


def _offer_tools(step: Step, command: cmd.Prompt) -> None:
    if command.tools and tuple(command.tools) != step.run.client_tools:
        step.note(notes.ToolsOffered(tools=command.tools))


def _check_client_tools(tools: list[cmd.ClientTool], agent: replies.AgentInfo | None) -> None:
    if not (agent and agent.client_tools):
        raise CommandError(
            "forbidden", "This agent takes no `tools` from callers. Set `client_tools = true` to allow it."
        )
    if taken := next((tool.name for tool in tools if tool.name in agent.tools), None):
        raise CommandError("invalid_request", f"The agent has a tool named {taken!r} already. Rename yours.")


def _user_message(step: Step, command: _Input, stored: Sequence[uploads.Upload]) -> UserMessage:
    text: list[Content] = [TextContent(text=command.message)] if command.message.strip() else []
    images = [ImageContent(data=image.data, mime_type=image.mime_type) for image in command.images or ()]
    message = UserMessage(
        content=[*text, *images],
        files=command.files or None,
        input_id=step.mint("i"),
        actor=command.actor,
        metadata=command.metadata,
        timestamp=step.now_ms,
    )
    return uploads.told_of(step.state.files, message, stored) if stored else message


def _note_who_answers(step: Step, command: cmd.Prompt | cmd.ResumePending) -> None:
    if directs(command):
        step.note(
            notes.RunDirected(
                agent=command.agent, guest=command.guest, model=command.model, thinking_level=command.thinking_level
            )
        )
