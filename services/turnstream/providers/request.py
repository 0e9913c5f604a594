"""What a model is asked, in no dialect."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from turnstream.protocol.messages import ModelMessage, ThinkingLevel
from turnstream.protocol.tools import ToolSpec

_READ_BY_MODELS = frozenset({"role", "content", "files", "toolCallId", "toolName", "isError"})


class ModelRequest(msgspec.Struct, kw_only=True):
    """What a model is asked. `messages` is already a valid history.

    `memo` is a cache: pass it again with the session's next request. `max_wait_s` is how long the call may wait for a
    rate limit to lift. `on_body` is given the exact bytes of each HTTP request, before they are sent.
    """

    system: str = ""
    messages: Sequence[ModelMessage]
    tools: Sequence[ToolSpec] = ()
    thinking_level: ThinkingLevel = "off"
    max_tokens: int
    memo: dict[Any, Any] = {}
    traceparent: str | None = None
    max_wait_s: float = 300
    on_body: Callable[[bytes], None] | None = None
    _guess_form: bool = False  # Try other forms even after a refusal that does not say what it dislikes.


def as_json(request: ModelRequest, model_id: str) -> bytes:
    """What is recorded for a model that answers in this process, and so is sent no bytes."""
    tools = [{"name": tool.name, "description": tool.description, "schema": tool.schema} for tool in request.tools]
    messages = [
        {key: value for key, value in msgspec.to_builtins(message).items() if key in _READ_BY_MODELS}
        for message in request.messages
    ]
    settings = {"model": model_id, "maxTokens": request.max_tokens, "thinkingLevel": request.thinking_level}
    return msgspec.json.encode(settings | {"system": request.system, "tools": tools, "messages": messages})
