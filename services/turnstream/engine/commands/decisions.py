"""What each command that writes does to a session. A refusal raises, and so writes nothing."""

import msgspec
from msgspec import Struct

from turnstream.engine import loop, notes
from turnstream.engine.commands import input_commands, lifecycle, memories, queued_inputs
from turnstream.engine.file_map import Content
from turnstream.engine.fold import fingerprint
from turnstream.engine.prompt.suspects import refusals
from turnstream.engine.run import answers, files, inputs, summaries, work
from turnstream.engine.run.recording import NO_DIGEST
from turnstream.engine.run.uploads import Upload
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.engine.validation import validate
from turnstream.engine.waiting import approvals, children, timers
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, Wire


class Facts(Struct, frozen=True):
    """What a decision may need from outside the state: the host agent, and the state at a rewind's target."""

    host: replies.AgentInfo | None = None
    past: State | None = None
    content: Content | None = None  # What a `write_file` writes, which is in its blob by now.
    uploads: tuple[Upload, ...] = ()  # Likewise the files of an input, if its agent has a workspace.
    traceparent: str | None = None
    by_tool: bool = False  # A tool of the run in progress sends the command, and not a caller.
    has_input: bool = False  # The log holds the input that a `rate` names.

    @property
    def hooks(self) -> list[str]:
        return self.host.hooks if self.host else []


NO_FACTS = Facts()


def decide(step: Step, command: cmd.Write, facts: Facts = NO_FACTS) -> JsonObject:
    """Carry a command out, once however often its `requestId` is sent, and return its reply."""
    if command.request_id and (first := step.state.requests.get(command.request_id)):
        check_repeat(command, first.digest)
        return first.reply
    check_head(step.state, command)
    answer = _carry_out(step, command, facts)
    loop.apply_due(step)  # Now, so that the reply's `seq` includes it.
    reply: JsonObject = msgspec.to_builtins(answer or replies.Done(seq=step.state.seq))
    if command.request_id:
        step.note(notes.Answered(request_id=command.request_id, digest=digest(command), reply=reply))
    return reply


def digest(command: cmd.Write) -> str:
    body = msgspec.to_builtins(command)
    body.pop("wait", None)
    if isinstance(command, cmd.WriteFile | cmd.DeleteFile):  # A digest of a short file would let anyone guess it.
        body = {"path": command.path}
    body.get("guest", {}).pop("token", None)  # It is the caller's address, which is new each time.
    return fingerprint([type(command).__name__, body])


def check_repeat(command: cmd.Write, first_digest: str) -> None:
    if first_digest not in (digest(command), NO_DIGEST):
        raise reused_request_id()


def reused_request_id() -> CommandError:
    return CommandError("conflict", "This `requestId` was used for another request. Give each request its own.")


def check_open(state: State) -> None:
    if state.closing:
        raise CommandError("closed", "The session is closed. Fork it to go on from its history.")


def check_head(state: State, command: cmd.Write) -> None:
    if command.expected_seq not in (None, state.seq):
        raise CommandError(
            "conflict", f"The head is {state.seq}, not {command.expected_seq}. Read it again, and retry."
        )


def check_point(state: State, seq: int) -> None:
    if seq > state.seq:
        raise CommandError("invalid_request", f"The point {seq} is past the head, which is {state.seq}.")


def check_boundary(past: State) -> None:
    if not past.at_boundary:
        raise CommandError(
            "not_a_boundary",
            f"The point {past.seq} is not a boundary. Choose one at which nothing was in progress, "
            "such as the seq of an agent_settled.",
        )


def gives_work_to_own_agent(command: cmd.Write) -> bool:
    """Whether the command needs a worker of the session's own agent."""
    match command:
        case cmd.Prompt():
            return command.agent is None
        case cmd.Rewind():
            return command.summarize
    return isinstance(command, cmd.Compact | cmd.Bash | cmd.Retry | cmd.RunInput | cmd.Schedule)


def _carry_out(step: Step, command: cmd.Write, facts: Facts) -> Wire | None:
    state = step.state
    if not isinstance(command, _ALLOWED_WHEN_CLOSED):
        check_open(state)
    match command:
        case cmd.Prompt():
            return input_commands.prompt(step, command, facts.host, facts.traceparent, facts.uploads)
        case cmd.Steer() | cmd.FollowUp():
            queue: ev.Queue = "steer" if isinstance(command, cmd.Steer) else "followUp"
            return input_commands.enqueue(step, command, queue, facts.uploads)
        case cmd.Retry():
            return input_commands.retry(step, facts.traceparent)
        case cmd.ClearQueue():
            return queued_inputs.drop(step, command)
        case cmd.EditInput():
            queued_inputs.edit(step, command)
        case cmd.RunInput():
            return queued_inputs.run(step, command, facts.traceparent)
        case cmd.Rate():
            _rate(step, command, facts.has_input)
        case cmd.ResumePending():
            return input_commands.resume(step, command)
        case cmd.Abort():
            return _abort(step, command)
        case cmd.AbortRetry():
            _abort_retry(step)
        case cmd.Compact():
            _check_idle(state)
            step.emit(ev.CompactionStart(reason="manual"))
            if command.custom_instructions:
                step.note(notes.CompactionInstructed(text=command.custom_instructions))
        case cmd.Rewind():
            assert facts.past
            return _rewind(step, facts.past, command.summarize)
        case cmd.RestoreWithheld():
            # A worker of format 1 withholds whenever the context holds refusals. This event makes it leave the session.
            if state.withheld or refusals(state):
                step.emit(ev.WithheldRestored())
        case cmd.Bash():
            _bash(step, command, facts.host)
        case cmd.AbortBash():
            _abort_shell(step)
        case cmd.SetSessionName():
            step.emit(ev.SessionInfoChanged(name=command.name or None))
        case cmd.SetThinkingLevel():
            if command.level != (state.thinking_level or (facts.host and facts.host.thinking_level)):
                step.emit(ev.ThinkingLevelChanged(level=command.level))
        case cmd.SetModel():
            if (command.model or None) != state.model:
                step.emit(ev.ModelChanged(model=command.model or None))
        case cmd.SetInstructions():
            if (command.instructions or None) != state.instructions:
                step.emit(ev.InstructionsChanged(instructions=command.instructions or None))
        case cmd.SetMetadata():
            _merge_metadata(step, command.metadata)
        case cmd.SetAgent():
            _set_agent(step, command.agent)
        case cmd.AppendEntry():
            step.emit(ev.EntryAppended(entry=ev.CustomEntry(custom_type=command.custom_type, data=command.data)))
        case cmd.WriteFile():
            assert facts.content and command.mime_type
            memories.check_room(state, command.path, facts.content.size)
            written = files.write(step, command.path, facts.content, command.mime_type, command.if_hash, command.actor)
            return replies.Done(seq=written.seq)
        case cmd.DeleteFile():
            files.delete(step, command.path, command.if_hash, command.actor)
        case cmd.Approve():
            approvals.answer(step, command, facts.hooks)
        case cmd.Resolve():
            input_commands.resolve(step, command, facts.hooks)
        case cmd.Schedule():
            return timers.schedule(step, command, by_tool=facts.by_tool)
        case cmd.Unschedule():
            timers.cancel(step, command.timer_id, "unscheduled")
        case cmd.Close() | cmd.Delete():
            _close(step, facts.host)
    return None


_ALLOWED_WHEN_CLOSED = (
    cmd.Close,
    cmd.Delete,
    cmd.Abort,
    cmd.AbortRetry,
    cmd.AbortBash,
    cmd.Approve,
    cmd.Resolve,
    cmd.Unschedule,
    cmd.Rate,
)


def _rate(step: Step, command: cmd.Rate, has_input: bool) -> None:
    if not has_input:
        raise CommandError(
            "not_found", f"The session has no input {command.input_id[:80]!r}. Give the `inputId` of a user's message."
        )
    comment = command.comment or None
    step.emit(ev.AnswerRated(input_id=command.input_id, score=command.score, comment=comment, actor=command.actor))


def _abort(step: Step, command: cmd.Abort) -> replies.Done:
    state, before = step.state, replies.Done(seq=step.state.seq)
    children.dismiss(step, lambda child: not child.wait_id and command.run_id in (None, child.run_id))
    if command.run_id and not (state.run and state.run.id == command.run_id):
        return before
    if state.summary and not state.summary.in_run and not command.run_id:
        summaries.abort(step)  # A prompt that waited behind it now starts.
    elif state.run:
        _abort_run(step, command.queue)
        return before
    if command.queue == "clear" and state.queued:
        inputs.clear(step)
    return before


def _abort_run(step: Step, queue: cmd.AbortQueue) -> None:
    state = step.state
    if state.summary and state.summary.in_run:
        summaries.abort(step)
    if step.run.abort != queue and not (state.closing and step.run.abort == "clear"):
        step.note(notes.AbortRequested(queue=queue))


def _abort_retry(step: Step) -> None:
    state, run = step.state, step.state.run
    if run and run.retry_at and not run.abort and not state.summary and "turn" not in state.claims:
        assert run.answer
        error = f"The retry was cancelled. {run.answer.error_message}"
        answers.end_retries(step, error)
        inputs.finish(step, "failed", error, "model_error")
        loop.settle(step)


def _check_idle(state: State) -> None:
    if state.run or state.summary:
        raise CommandError("busy", f"The session is {work.status(state)}. Wait until it is idle, or abort.")


def _merge_metadata(step: Step, changes: JsonObject) -> None:
    before = step.state.metadata or {}
    merged = {key: value for key, value in (before | changes).items() if value is not None or key not in changes}
    validate(cmd.SetMetadata(metadata=merged))
    if fingerprint(merged) != fingerprint(before):
        step.emit(ev.MetadataChanged(metadata=merged))


def _set_agent(step: Step, agent: str) -> None:
    if agent != step.state.agent:
        _check_idle(step.state)
        if step.state.shell:
            raise CommandError("busy", "A shell command is in progress. Wait for it, or send abort_bash.")
        step.emit(ev.AgentChanged(agent=agent))


def _rewind(step: Step, past: State, summarize: bool) -> replies.Done:
    _check_idle(step.state)
    check_boundary(past)
    if summarize and summaries.left_behind(step.state, past.seq):
        step.emit(ev.RewindStarted(to_seq=past.seq))
    else:
        summaries.rewind(step, past)
    return replies.Done(seq=step.state.seq)


def _bash(step: Step, command: cmd.Bash, host: replies.AgentInfo | None) -> None:
    if not (host and host.shell):
        raise CommandError("forbidden", f"The agent {step.state.agent!r} has no shell. Set `shell = true` to allow it.")
    if step.state.shell:
        raise CommandError("busy", "A shell command is in progress. Wait for it, or send abort_bash.")
    step.emit(ev.BashStarted(command=command.command, id=command.id, exclude_from_context=command.exclude_from_context))


def _abort_shell(step: Step) -> None:
    if step.state.shell and not step.state.shell.aborted:
        step.note(notes.ShellAbortRequested())


def _close(step: Step, host: replies.AgentInfo | None) -> None:
    state = step.state
    if state.closing:
        return
    step.note(notes.CloseRequested())
    timers.cancel_all(step)
    lifecycle.schedule_hook(step, "session_end", host)
    _abort_shell(step)
    if state.summary:
        summaries.abort(step)
    if state.run:
        _abort_run(step, "clear")
