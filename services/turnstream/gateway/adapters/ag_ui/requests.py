"""What an AG-UI client posts. The history in it is not trusted: it only says what is new, and what the client has."""

from collections.abc import Sequence

from ag_ui import core as ag
from pydantic import ValidationError

from turnstream.gateway.adapters.exchange import Call, CallOwners, Exchange
from turnstream.gateway.adapters.from_user import Attachment, Decision, Output, UserInput
from turnstream.gateway.adapters.reading import page_cursor
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, clip


def parse(body: JsonObject) -> ag.RunAgentInput:
    try:
        return ag.RunAgentInput.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        problem = clip(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", 300)
        raise CommandError("invalid_request", f"{problem}. Send a RunAgentInput of AG-UI 1.0.") from None


def user_input_in(run: ag.RunAgentInput) -> UserInput | None:
    """The user's message, if the conversation ends with one."""
    spoken = [message for message in run.messages if message.role not in ("system", "developer", "activity")]
    if not spoken or not isinstance(last := spoken[-1], ag.UserMessage):
        return None
    shown = tuple({"description": item.description, "value": item.value} for item in run.context or ())
    return UserInput(last.id, *_split(last.content), attempt=run.run_id, page_context=shown)


def wants_regeneration(run: ag.RunAgentInput) -> bool:
    return isinstance(run.forwarded_props, dict) and run.forwarded_props.get("regenerate") is True


def wanted_page(run: ag.RunAgentInput) -> int | None:
    return page_cursor(run.forwarded_props.get("before")) if isinstance(run.forwarded_props, dict) else None


def client_tools(run: ag.RunAgentInput) -> list[JsonObject]:
    return [{"name": t.name, "description": t.description, "schema": t.parameters or {}} for t in run.tools or ()]


def call_owners(run: ag.RunAgentInput) -> CallOwners:
    """An answer's messages have ids that begin with that of their exchange, and follow the user's message."""
    owners: CallOwners = {}
    user_input_id = ""
    for message in run.messages:
        if isinstance(message, ag.UserMessage):
            user_input_id = message.id
        elif isinstance(message, ag.AssistantMessage):
            for call in message.tool_calls or ():
                owners[call.id] = owners.get(call.id, frozenset()) | {user_input_id, message.id.rpartition("-")[0]}
    return owners


def copy_of(exchange: Exchange, run: ag.RunAgentInput) -> Sequence[ag.Message]:
    """The client's copy of an answer. Earlier answers are left out, since their calls may have had the same ids."""
    own = (at for at, message in enumerate(run.messages) if message.id == exchange.user_input.id)
    return run.messages[next(own, -1) + 1 :]


def replies_in(run: ag.RunAgentInput, asking: list[Call], current: Exchange | None) -> list[Decision | Output]:
    entries = {entry.interrupt_id: entry for entry in run.resume or ()}
    posted = copy_of(current, run) if current else ()
    results = {message.tool_call_id: message for message in posted if isinstance(message, ag.ToolMessage)}
    replies: list[Decision | Output] = []
    for call in asking:
        assert call.wait
        if entry := entries.get(call.wait.id):
            replies.append(_decision(entry) if call.asks == "approval" else _answer(entry))
        elif result := results.get(call.id):
            text, images = _split(result.content)
            replies.append(Output(call.wait.id, result.error or text, bool(result.error), images))
    return replies


def _decision(entry: ag.ResumeEntry) -> Decision:
    if entry.status == "cancelled":
        return Decision(entry.interrupt_id, approved=False, reason="The request was dismissed.")
    return Decision.from_json(entry.interrupt_id, entry.payload)


def _answer(entry: ag.ResumeEntry) -> Output:
    if entry.status == "cancelled":
        return Output(entry.interrupt_id, "The user dismissed the question.", is_error=True)
    payload = entry.payload
    return Output(entry.interrupt_id, payload.get("answer", payload) if isinstance(payload, dict) else payload)


def _split(content: str | Sequence[ag.ContentPart]) -> tuple[str, tuple[Attachment, ...]]:
    if isinstance(content, str):
        return content, ()
    texts, attachments = [], []
    for part in content:
        if isinstance(part, ag.TextPart):
            texts.append(part.text)
            continue
        name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
        if isinstance(part.source, ag.DataSource):
            attachments.append(Attachment(part.source.mime_type, part.source.value, name))
        else:
            attachments.append(Attachment.from_url(part.source.value, part.source.mime_type, name))
    return "\n".join(texts), tuple(attachments)
