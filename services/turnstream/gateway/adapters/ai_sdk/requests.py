"""What `useChat` posts. The history in it is not trusted: it only says what is new, and what the client has."""

import msgspec

from turnstream.gateway.adapters.chat import Redo
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.from_user import Attachment, Decision, Output, UserInput
from turnstream.protocol.ai_sdk import ChatRequest, PostedApproval, PostedMessage, PostedPart
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, clip


def parse(body: JsonObject) -> ChatRequest:
    try:
        request = msgspec.convert(body, ChatRequest)
    except msgspec.ValidationError as error:
        problem = clip(str(error), 300)
        raise CommandError("invalid_request", f"{problem}. Send what DefaultChatTransport sends.") from None
    if not request.messages or request.messages[-1].role == "system":
        raise CommandError("invalid_request", "`messages` must end with the user's message, or with the answer.")
    return request


def continued_by(request: ChatRequest) -> PostedMessage | None:
    """The answer that the client will add the response to, if it sends no message."""
    named = next((one for one in request.messages if one.id == request.message_id), request.messages[-1])
    if request.trigger == "submit-message" and named.role == "assistant":
        return named
    return request.messages[-1] if request.messages[-1].role == "assistant" else None


def redo_of(request: ChatRequest) -> Redo | None:
    if request.trigger == "regenerate-message":
        return "regenerate"
    return "edit" if request.message_id == request.messages[-1].id else None


def user_input_in(request: ChatRequest) -> UserInput:
    last = request.messages[-1]
    text = "\n".join(part.text for part in last.parts if part.type == "text")
    files = [Attachment.from_url(p.url, p.media_type, p.filename) for p in last.parts if p.type == "file"]
    # The id of the answer to replace is new each time, so it tells a second click from a second copy.
    return UserInput(last.id, text, tuple(files), attempt=None if request.message_id == last.id else request.message_id)


def client_tools(request: ChatRequest) -> list[JsonObject]:
    tools = (request.tools or {}).items()
    return [{"name": name, "description": tool.description, "schema": tool.parameters} for name, tool in tools]


def replies_in(request: ChatRequest, exchanges: list[Exchange]) -> list[Decision | Output]:
    """What the client's copies of these answers hold for the calls that wait."""
    replies: list[Decision | Output] = []
    answers = {message.id: message for message in request.messages if message.role == "assistant"}
    for exchange in exchanges:
        parts = answers[exchange.answer_id].calls if exchange.answer_id in answers else {}
        for call in exchange.asking:
            assert call.wait
            match parts.get(call.id):
                case PostedPart(state="approval-responded", approval=PostedApproval(approved=bool(approved)) as posted):
                    replies.append(Decision(posted.id, approved, posted.reason))
                case PostedPart(state="output-available", output=output):
                    replies.append(Output(call.wait.id, output))
                case PostedPart(state="output-error", error_text=text):
                    replies.append(Output(call.wait.id, text or "The tool failed.", is_error=True))
    return replies
