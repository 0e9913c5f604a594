"""What `useChat` posts. The history in it is not trusted: it only says what is new, and what the client has."""

from typing import Any, Literal

import msgspec

from turnstream.gateway.adapters.chat import Redo
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.said import Attachment, Decision, Output, Said
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, Wire, clip


class PostedApproval(Wire, frozen=True, kw_only=True):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(Wire, frozen=True, kw_only=True):
    type: str
    text: str = ""
    url: str = ""
    media_type: str | None = None
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    provider_executed: bool | None = None
    output: Any = None
    error_text: str | None = None
    approval: PostedApproval | None = None


class PostedMessage(Wire, frozen=True, kw_only=True):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[Part]

    @property
    def calls(self) -> dict[str, Part]:
        return {part.tool_call_id: part for part in self.parts if part.tool_call_id}


class PostedTool(Wire, frozen=True, kw_only=True):
    """A tool of the front end, as assistant-ui declares it."""

    description: str = ""
    parameters: JsonObject = msgspec.field(default_factory=dict)


class ChatRequest(Wire, frozen=True, kw_only=True):
    """Send a message, or answer approvals and tool calls. Only what is new in `messages` is taken."""

    id: str
    messages: list[PostedMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: dict[str, PostedTool] | None = None

    @classmethod
    def parse(cls, body: JsonObject) -> "ChatRequest":
        try:
            request = msgspec.convert(body, cls)
        except msgspec.ValidationError as error:
            problem = clip(str(error), 300)
            raise CommandError("invalid_request", f"{problem}. Send what DefaultChatTransport sends.") from None
        if not request.messages or request.messages[-1].role == "system":
            raise CommandError("invalid_request", "`messages` must end with the user's message, or with the answer.")
        return request

    @property
    def continued(self) -> PostedMessage | None:
        """The answer that the client will add the response to, if it sends no message."""
        named = next((one for one in self.messages if one.id == self.message_id), self.messages[-1])
        if self.trigger == "submit-message" and named.role == "assistant":
            return named
        return self.messages[-1] if self.messages[-1].role == "assistant" else None

    @property
    def redo(self) -> Redo | None:
        if self.trigger == "regenerate-message":
            return "regenerate"
        return "edit" if self.message_id == self.messages[-1].id else None

    def said(self) -> Said:
        last = self.messages[-1]
        text = "\n".join(part.text for part in last.parts if part.type == "text")
        files = [Attachment.from_url(p.url, p.media_type, p.filename) for p in last.parts if p.type == "file"]
        # The id of the answer to replace is new each time, so it tells a second click from a second copy.
        return Said(last.id, text, tuple(files), attempt=None if self.message_id == last.id else self.message_id)

    def client_tools(self) -> list[JsonObject]:
        tools = (self.tools or {}).items()
        return [{"name": name, "description": tool.description, "schema": tool.parameters} for name, tool in tools]

    def replies(self, exchanges: list[Exchange]) -> list[Decision | Output]:
        """What the client's copies of these answers hold for the calls that wait."""
        replies: list[Decision | Output] = []
        answers = {message.id: message for message in self.messages if message.role == "assistant"}
        for exchange in exchanges:
            parts = answers[exchange.answer_id].calls if exchange.answer_id in answers else {}
            for call in exchange.asking:
                assert call.wait
                match parts.get(call.id):
                    case Part(state="approval-responded", approval=PostedApproval(approved=bool(approved)) as posted):
                        replies.append(Decision(posted.id, approved, posted.reason))
                    case Part(state="output-available", output=output):
                        replies.append(Output(call.wait.id, output))
                    case Part(state="output-error", error_text=text):
                        replies.append(Output(call.wait.id, text or "The tool failed.", is_error=True))
        return replies
