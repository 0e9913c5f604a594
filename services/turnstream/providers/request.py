"""What a model is asked, in no dialect."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from turnstream.protocol.messages import ModelMessage, ThinkingLevel
from turnstream.protocol.tools import ToolSpec


class ModelRequest(msgspec.Struct, kw_only=True):
    """What a model is asked. `messages` is already a valid history.

    `memo` is a cache: pass it again with the session's next request. `max_wait_s` is how long the call may wait for a
    rate limit to lift. `on_body` is given the exact bytes of each HTTP request, before they are sent. With
    `guess_form`, other forms of the request are tried even after a refusal that does not say what it dislikes.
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
    guess_form: bool = False
