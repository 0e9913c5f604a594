"""A request's messages as JSON, in the form that the server takes, at the cost of the new messages alone."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha512
from itertools import compress, count
from operator import is_not

from msgspec import Struct
from msgspec.structs import replace

from turnstream.protocol.messages import (
    IMAGE_TYPES,
    AssistantMessage,
    Content,
    ImageContent,
    ModelMessage,
    TextContent,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnstream.protocol.wire import JsonObject, encode
from turnstream.providers.dialects.form import Form
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest

# Said between a tool's result and the user's words, for a server on which the user may speak only after an answer.
FILLER = AssistantMessage(
    content=[TextContent(text="I see.")], api="", model="", agent="", usage=Usage(), stop_reason="stop", timestamp=0
)

_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_ID_CHARACTERS = string.ascii_letters + string.digits


class _Encoded(Struct):
    """Turns as comma-led JSON items, each with the number of messages up to its end."""

    variant: object
    messages: Sequence[ModelMessage] = ()
    turns: list[bytes] = []
    ends: list[int] = []


def encoded_turns(
    model: Model, request: ModelRequest, form: Form, items_of: Callable[[Sequence[ModelMessage]], list[JsonObject]]
) -> list[bytes]:
    """Encode each turn (one message, or a batch of tool results), reusing the unchanged prefix of the last request.

    The list belongs to the request's memo: do not change it.
    """
    preface = request.system if form.system_as_user and request.system.strip() else ""
    variant = (model.api, model.id, form, bool(request.tools), preface)
    known: _Encoded | None = request.memo.get("encoded")
    if known is None or known.variant != variant:
        known = request.memo["encoded"] = _Encoded(variant)
    messages = tuple(request.messages)
    batched = ("toolResult", "user") if form.alternates else ("toolResult",)

    def batch_goes_on(position: int) -> bool:
        return position < len(messages) and messages[position - 1].role == messages[position].role in batched

    # The first position that differs, found without a Python loop over the whole history.
    same = next(compress(count(), map(is_not, known.messages, messages)), min(len(known.messages), len(messages)))
    while known.ends and (known.ends[-1] > same or batch_goes_on(known.ends[-1])):
        known.ends.pop()
        known.turns.pop()
    known.messages = messages
    start = known.ends[-1] if known.ends else 0
    for end in range(start + 1, len(messages) + 1):
        if batch_goes_on(end):
            continue
        before, turn = messages[start - 1] if start else None, messages[start:end]
        if said := [message for message in turn if isinstance(message, UserMessage)]:
            items = items_of([FILLER]) if form.alternates and isinstance(before, ToolResultMessage) else []
            items += items_of([_joined(said, "" if start else preface)])
        else:
            caller = before if isinstance(turn[0], ToolResultMessage) else turn[0]
            ids = (form.rewrites_own_ids, form.id_length)
            items = items_of([with_sendable_ids(message, caller, model, *ids) for message in turn])
        known.turns.append(b"".join([b"," + encode(item) for item in items]))
        known.ends.append(start := end)
    return known.turns


def json_body(fields: JsonObject, name: str, turns: list[bytes]) -> bytes:
    """The object `fields`, with the encoded turns as its last field."""
    return b"".join([encode(fields)[:-1], b',"%s":[' % name.encode(), turns[0][1:], *turns[1:], b"]}"])


def sendable(content: Iterable[Content]) -> list[Content]:
    """The content, with a note in place of each image in a format that no vendor reads."""
    return [
        TextContent(text=f"[An image of type {block.mime_type} was left out.]")
        if isinstance(block, ImageContent) and block.mime_type not in IMAGE_TYPES
        else block
        for block in content
    ]


def with_sendable_ids(
    message: ModelMessage, caller: ModelMessage | None, model: Model, even_own: bool, length: int | None
) -> ModelMessage:
    """An answer or a tool's result, with call ids that the model takes. `caller` is the answer that made the calls.

    A model's own ids go back unchanged: some models read meaning from them, and some signatures name them.
    """
    own = isinstance(caller, AssistantMessage) and (caller.api, caller.model) == (model.api, model.id)
    if own and not (even_own or length):
        return message
    if isinstance(message, ToolResultMessage):
        return replace(message, tool_call_id=_sendable_id(message.tool_call_id, length))
    content = [
        replace(block, id=_sendable_id(block.id, length)) if isinstance(block, ToolCall) else block
        for block in message.content
    ]
    return replace(message, content=content)


def _sendable_id(call_id: str, length: int | None) -> str:
    """The id itself if it will do, or else one derived from it, so that every request has the same."""
    if _SAFE_ID.fullmatch(call_id) and (not length or (len(call_id) == length and call_id.isalnum())):
        return call_id
    digest = sha512(call_id.encode()).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[: length or 24])


def _joined(messages: list[UserMessage], preface: str) -> UserMessage:
    if len(messages) == 1 and not preface:
        return messages[0]
    content: list[Content] = [TextContent(text=preface)] if preface else []
    for message in messages:
        first, *rest = message.content
        if content and isinstance(content[-1], TextContent) and isinstance(first, TextContent):
            first = TextContent(text=f"{content[-1].text}\n\n{first.text}")
            content.pop()
        content += [first, *rest]
    files = [file for message in messages for file in message.files or ()]
    return replace(messages[0], content=content, files=files or None)
