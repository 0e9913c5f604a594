"""Two ways to show a session: as a conversation, and as its events."""

import shlex
from collections.abc import Callable, Iterable
from datetime import datetime

from turnstream.cli.output.terminal import Screen, compact_json, one_line, print_json
from turnstream.protocol import events, messages
from turnstream.protocol.files import OUTPUTS, is_within
from turnstream.protocol.wire import JsonObject

_GLIMPSE_CHARS = 200
_ENVELOPE = {"type", "sessionId", "runId", "seq", "after", "time"}


def local_time(unix_ms: int) -> str:
    return f"{datetime.fromtimestamp(unix_ms / 1000):%Y-%m-%d %H:%M:%S}"


def call_text(tool_name: str, args: JsonObject) -> str:
    return f"{tool_name}({', '.join(f'{name}={compact_json(value)}' for name, value in args.items())})"


def approval_text(approval: events.ApprovalRequested) -> str:
    """The arguments are whole and in JSON, since a person decides by them."""
    reason = f" ({one_line(approval.reason)})" if approval.reason else ""
    return f"{approval.tool_name} {compact_json(approval.args)}{reason}"


def wait_text(wait: events.WaitStarted) -> str:
    if wait.kind != "question":
        return one_line(call_text(wait.tool_name, wait.args), _GLIMPSE_CHARS)
    options = f" ({' / '.join(wait.args['options'])})" if wait.args.get("options") else ""
    return one_line(wait.args["question"] + options)


def expiry_text(wait: events.ApprovalRequested | events.WaitStarted) -> str:
    return f"  expires {local_time(wait.expires_at)}" if wait.expires_at else ""


def timer_text(timer: events.TimerSet) -> str:
    repeats = f" ({timer.cron}, {timer.timezone or 'UTC'})" if timer.cron else ""
    return one_line(f"{timer.timer_id}, due {local_time(timer.due_at)}{repeats}: {timer.message}", _GLIMPSE_CHARS)


def withheld_text(event: events.ContextWithheld) -> str:
    return f"{event.model} refuses the {event.what} at seq {', '.join(map(str, event.seqs))}"


def withheld_notice(event: events.ContextWithheld) -> str:
    remedy = f"turnstream restore-withheld {event.session_id}"
    return f"Left out from now on, since {withheld_text(event)}. Undo that with `{remedy}`."


def output_notice(event: events.FileWritten) -> str | None:
    if not is_within(event.path, OUTPUTS):
        return None
    remedy = f"turnstream get-file {event.session_id} {shlex.quote(event.path)}"
    return f"New output of {event.size:,} bytes. Fetch it with `{remedy}`."


class Transcript:
    """The conversation, from its messages or as its events arrive."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._answer_shown_chars = 0
        self._output_shown = self._in_commentary = False

    def show_message(self, message: messages.Message) -> None:
        screen = self._screen
        match message:
            case messages.UserMessage():
                files = "".join(f" [{one_line(file.name)}]" for file in message.files or ())
                screen.line(f"{message.actor or ''}> {message.text}{_attachments(message.content)}{files}", "bold")
            case messages.AssistantMessage():
                if text := _all_text(message) + _attachments(message.content):
                    screen.line(text)
                self._show_remarks(message)
                for call in message.tool_calls:
                    self._show_call(call.name, call.arguments)
                if message.stop_reason in ("error", "aborted"):
                    screen.line(f"[{message.error_message or message.stop_reason}]", "red")
            case messages.ToolResultMessage():
                self._show_result(message.content, message.is_error)
            case messages.BashExecutionMessage():
                screen.line(f"!{message.command}", "bold")
                screen.write(message.output)
                self._show_exit(message)
            case messages.CompactionSummaryMessage() | messages.BranchSummaryMessage():
                screen.line(f"[Summary] {message.summary}", "dim")
            case _:  # A role that is newer than this version.
                screen.line(f"[{one_line(message.role)}] {one_line(compact_json(message), _GLIMPSE_CHARS)}", "dim")

    def show_event(self, event: events.AnyEvent) -> None:
        """Users' messages are left out: whoever typed them has them on the screen."""
        screen = self._screen
        match event:
            case events.MessageUpdate(assistant_message_event=step):
                if step.type == "text_delta" and step.delta:
                    screen.write(step.delta)
                    self._answer_shown_chars += len(step.delta)
                elif step.type == "text_start":
                    if self._in_commentary:
                        screen.end_line()
                    self._in_commentary = step.commentary
                elif step.type == "thinking_delta" and step.delta:
                    screen.write(step.delta, "dim")
                elif step.type == "thinking_end":
                    screen.end_line()
            case events.MessageEnd(message=messages.AssistantMessage() as answer):
                written = "".join(block.text for block in answer.content if isinstance(block, messages.TextContent))
                screen.write(written[self._answer_shown_chars :])  # Deltas can be lost; this cannot.
                screen.write(_attachments(answer.content))
                screen.end_line()
                self._answer_shown_chars = 0
                self._show_remarks(answer)
            case events.ToolExecutionStart():
                self._show_call(event.tool_name, event.args)
            case events.ToolExecutionUpdate():
                screen.line(f"  … {one_line(event.partial_result.text, _GLIMPSE_CHARS)}", "dim")
            case events.ToolExecutionEnd():
                self._show_result(event.result.content, event.is_error)
            case events.BashExecutionUpdate():
                screen.write(event.delta)
                self._output_shown = True
            case events.BashFinished():
                if not self._output_shown:
                    screen.write(event.message.output)
                self._output_shown = False
                self._show_exit(event.message)
            case _ if remark := _remark(event):
                screen.line(f"[{one_line(remark)}]", "yellow")

    def _show_remarks(self, answer: messages.AssistantMessage) -> None:
        if ran := dict.fromkeys(step.name for step in answer.provider_steps or () if not step.result_of):
            self._screen.line(f"[The provider ran {one_line(', '.join(ran), _GLIMPSE_CHARS)}.]", "cyan")
        for source in dict.fromkeys(one.url or one.title for one in answer.citations):
            if source:
                self._screen.line(f"[Source: {one_line(source)}]", "dim")
        if answer.stop_reason == "length":
            self._screen.line("[Cut off at the model's token limit.]", "yellow")
        elif answer.incomplete == "refused":
            self._screen.line("[The model refused.]", "yellow")

    def _show_call(self, tool_name: str, args: JsonObject) -> None:
        self._screen.line(f"→ {one_line(call_text(tool_name, args), _GLIMPSE_CHARS)}", "cyan")

    def _show_result(self, content: list[messages.Content], is_error: bool) -> None:
        text = one_line(messages.text_of(content), _GLIMPSE_CHARS) + _attachments(content)
        self._screen.line(f"← error: {text}" if is_error else f"← {text}", "red" if is_error else "dim")

    def _show_exit(self, message: messages.BashExecutionMessage) -> None:
        self._screen.end_line()
        if message.cancelled or message.exit_code:
            self._screen.line("[Cancelled.]" if message.cancelled else f"[Exit status {message.exit_code}.]", "yellow")


def _all_text(answer: messages.AssistantMessage) -> str:
    texts = [block for block in answer.content if isinstance(block, messages.TextContent)]
    return "".join(block.text + "\n" * block.commentary for block in texts)


def _remark(event: events.AnyEvent) -> str | None:
    match event:
        case events.AutoRetryStart() | events.SummarizationRetryScheduled():
            attempt = f"{event.attempt} of {event.max_attempts}"
            return f"Retry {attempt} in {event.delay_ms / 1000:.1f} s, after: {event.error_message}"
        case events.CompactionStart():
            return "Summarising the older messages."
        case events.CompactionEnd(error_message=str(message)):
            return f"The summary failed: {message}"
        case events.ApprovalResolved():
            return f"{event.decision.capitalize()}{f' by {event.actor}' if event.actor else ''}."
        case events.WaitStarted(kind="agent"):
            return f"The sub-agent works in the session {event.child_id}."
        case events.WaitStarted(kind="result" | "client"):
            return f"Waiting for the result of {event.tool_name}, as {event.wait_id}."
        case events.TimerSet():
            return f"The timer {event.timer_id} is due at {local_time(event.due_at)}."
        case events.ChainSlowed():
            return f"Runs keep starting runs, so the next one waits until {local_time(event.until)}."
        case events.TimerFired():
            return f"The timer {event.timer_id} fired."
        case events.TimerCancelled():
            return f"The timer {event.timer_id} was cancelled."
        case events.ContextWithheld():
            return withheld_notice(event)
        case events.FileWritten():
            return output_notice(event)
        case events.WithheldRestored():
            return "What was left out is sent again."
        case events.Redacted():
            return f"Redacted. Events changed: {len(event.seqs):,}."
        case events.RunResumed():
            return "Another worker took the run over."
        case events.AgentSettled(aborted=True):
            return "Aborted."
        case events.UnknownEvent():
            return f"{event.type} {one_line(_details(event.raw), _GLIMPSE_CHARS)}".rstrip()
    return None


def _attachments(content: Iterable[object]) -> str:
    """Names the blocks that cannot be shown: images, and types that are newer than this version."""
    return "".join(
        f" [{block.mime_type if isinstance(block, messages.ImageContent) else block.type}]"
        for block in content
        if isinstance(block, messages.ImageContent | messages.UnknownContent)
    )


def event_printer(*, as_json: bool, name_sessions: bool = False) -> Callable[[JsonObject], None]:
    return print_json if as_json else _EventLines(name_sessions).show


class _EventLines:
    """One line an event. The deltas of one block of an answer flow into one line."""

    def __init__(self, name_sessions: bool) -> None:
        self._screen = Screen()
        self._name_sessions = name_sessions
        self._open_block: object = None

    def show(self, event: JsonObject) -> None:
        if event["type"] != "message_update":
            self._open_block = None
            self._begin_line(event)
            self._screen.write(one_line(_details(event), _GLIMPSE_CHARS) + "\n")
        elif delta := event["assistantMessageEvent"].get("delta"):
            block = (event["sessionId"], event["after"], event["assistantMessageEvent"]["contentIndex"])
            if block != self._open_block:
                self._open_block = block
                self._begin_line(event)
            self._screen.write(delta.replace("\n", " "), "bold")

    def _begin_line(self, event: JsonObject) -> None:
        self._screen.end_line()
        session = f"{event['sessionId']} " if self._name_sessions else ""
        self._screen.write(f"{session}{event.get('seq', '·'):>4} ", "dim")
        self._screen.write(f"{event['type']:<21} ", "cyan")


def _details(event: JsonObject) -> str:
    match event:
        case {"type": "turn_end"}:
            return ""
        case {"type": "agent_end", "messages": list(added)}:
            return f"{len(added)} messages"
        case {"type": "message_start", "message": {"role": str(role)}}:
            return role
        case {"message": {"role": str(role), "content": list(content)}}:
            return f"{role}: {_content_text(content)}"
        case {"type": "tool_execution_start", "toolName": str(tool_name), "args": dict(args)}:
            return call_text(tool_name, args)
        case {"type": "tool_execution_end", "result": {"content": list(content)}}:
            return f"{'error: ' if event['isError'] else ''}{_content_text(content)}"
        case {"type": "input_finished", "outcome": str(outcome)}:
            return f"{outcome}: {event.get('errorMessage') or event.get('text', '')}".removesuffix(": ")
    return " ".join(f"{name}={compact_json(value)}" for name, value in event.items() if name not in _ENVELOPE)


def _content_text(content: list[JsonObject]) -> str:
    return " ".join(
        call_text(block["name"], block["arguments"])
        if block["type"] == "toolCall"
        else block["text"]
        if block["type"] == "text"
        else f"[{block['type']}]"
        for block in content
    )
