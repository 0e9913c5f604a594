"""How a tool is described to a model, and called across the bus."""

from typing import Any

from turnstream.protocol.messages import Content, ThinkingLevel
from turnstream.protocol.wire import JsonObject, Wire


class ToolSpec(Wire, frozen=True, kw_only=True):
    """A tool as the model and the worker know it. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: JsonObject
    timeout_s: float = 300
    approval: bool = False
    approval_timeout_s: float | None = None
    at_most_once: bool = False


class ToolRequest(Wire, frozen=True, kw_only=True):
    """What a remote tool is sent. `metadata` is the session's."""

    session_id: str
    run_id: str
    tool_call_id: str
    args: JsonObject
    idempotency_key: str
    metadata: JsonObject


class ToolReply(Wire, frozen=True, kw_only=True):
    content: str | list[Content]
    details: Any = None
    is_error: bool = False


class GuestDefinition(Wire, frozen=True, kw_only=True):
    """What a caller answers on its guest's subject. It is never logged."""

    name: str
    instructions: str
    tools: list[ToolSpec]
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
