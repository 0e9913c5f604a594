"""What the AI SDK's `useChat` posts, as far as the gateway reads it. Other fields are ignored."""

from typing import Annotated, Any, Literal

import msgspec

from turnstream.protocol.wire import JsonObject, Wire


class PostedApproval(Wire, frozen=True, kw_only=True):
    id: str
    approved: bool | None = None
    reason: str | None = None


class PostedPart(Wire, frozen=True, kw_only=True):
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
    parts: list[PostedPart]

    @property
    def calls(self) -> dict[str, PostedPart]:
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


class Rating(Wire, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Rate an answer, from -1 (bad) to 1 (good). `messageId` is the id of one of its messages, or of its task."""

    message_id: str
    score: Annotated[float, msgspec.Meta(ge=-1, le=1)]
    comment: str | None = None


ROUTES = ("ai-sdk", "ai-sdk-7", "ai-sdk-7.1", "ag-ui", "a2a")
"""Each of these takes a `Rating` at `/{chat}/rate`."""
