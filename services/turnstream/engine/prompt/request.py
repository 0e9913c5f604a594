"""The one place that turns any context into messages that any provider accepts.

The log cannot be edited, so every repair is made here, the same way on each request. What comes out begins and ends
with the user's side, pairs each call with one result, has safe and distinct ids, and holds nothing empty.
"""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine.prompt.tokens import clip_tokens, failed
from turnstream.engine.state import Entry
from turnstream.protocol.limits import MAX_IMAGES
from turnstream.protocol.messages import (
    AssistantContent,
    AssistantMessage,
    BashExecutionMessage,
    BranchSummaryMessage,
    CompactionSummaryMessage,
    Content,
    ImageContent,
    ModelMessage,
    TextContent,
    ThinkingContent,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnstream.protocol.wire import encode

MAX_IMAGE_CHARS = 24_000_000
_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class Target(Struct, frozen=True):
    """Who is asked. `preamble` stands for the server, instructions and tools, to which signed thinking is bound."""

    api: str
    model: str
    agent: str
    preamble: str
    images: bool
    result_limit: int


class _Withheld(Struct):
    """What is left out of a request, by place in the context."""

    thinking_before: int = 0
    images: set[int] = set()
    everything: set[int] = set()


class RequestBuilder:
    """Builds a session's requests. It repeats no work while the context only grows, and is safe to throw away."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.memo: dict[Any, Any] = {}  # The provider's own: the messages as it last spelled them.
        self._restart([])

    def _restart(self, context: list[Entry]) -> None:
        self._context: list[Entry] = []
        self._messages: list[ModelMessage] = []
        self._call_ids: set[str] = set()
        self._withheld = _withheld(context, self.target)
        self._digest, self._hashed = sha256(self.target.preamble.encode()), 0

    def build(self, context: list[Entry]) -> list[ModelMessage]:
        done = len(self._context)
        # Lists compare by identity first, so this is quick.
        if context[:done] != self._context or any(map(_changes_the_past, context[done:])):
            self._restart(context)
        index = len(self._context)
        while index < len(context):
            index = self._add(context, index)
        self._context = context
        if not self._messages or isinstance(self._messages[-1], AssistantMessage):
            return [*self._messages, _said("Continue.")]
        return self._messages.copy()

    def binding_of(self, answer: Iterable[AssistantContent]) -> str | None:
        """What to keep with the answer to the last request. Only signed thinking needs anything."""
        signed = any(isinstance(block, ThinkingContent) and block.thinking_signature for block in answer)
        return self._binding() if signed else None

    def _binding(self) -> str:
        for message in self._messages[self._hashed :]:
            self._digest.update(encode(message))
        self._hashed = len(self._messages)
        return self._digest.hexdigest()[:16]

    def _add(self, context: list[Entry], index: int) -> int:
        """Add the entry at this index, with its results if it has calls. Returns the next index."""
        entry, message = context[index], context[index].message
        limit = self.target.result_limit
        match message:
            case _ if index in self._withheld.everything:
                if index - 1 not in self._withheld.everything:
                    self._messages.append(_said("[Messages are left out here: the provider kept refusing them.]"))
            case UserMessage():
                self._messages.append(replace(message, content=_labelled(self._content(message, index), message.actor)))
            case AssistantMessage() if not failed(message):
                return self._add_answer(context, index, message)
            case BashExecutionMessage() if not message.exclude_from_context:
                ending = "It was cancelled." if message.cancelled else f"Exit code: {message.exit_code}."
                shown = clip_tokens(f"$ {message.command}\n{message.output}", limit)
                self._messages.append(_said(f"I ran a shell command.\n{shown}\n{ending}"))
            case CompactionSummaryMessage():
                request = f"\n\nThe request then in progress:\n{clip_tokens(entry.request, limit // 4)}"
                summary = f"Summary of the conversation so far:\n{message.summary}"
                self._messages.append(_said(summary + request if entry.request else summary))
            case BranchSummaryMessage():
                self._messages.append(
                    _said(f"Summary of a path that was tried from here, and left:\n{message.summary}")
                )
        return index + 1

    def _add_answer(self, context: list[Entry], index: int, answer: AssistantMessage) -> int:
        end, results = index + 1, {}
        while end < len(context) and isinstance(result := context[end].message, ToolResultMessage):
            results[result.tool_call_id] = (end, result)
            end += 1

        own = (answer.api, answer.model) == (self.target.api, self.target.model)
        thinks = (
            own
            and index >= self._withheld.thinking_before
            and (answer.binding is None or answer.binding == self._binding())
        )
        blocks: list[AssistantContent] = []
        replies = []
        for block in answer.content:
            if isinstance(block, ToolCall):
                call = self._safe_call(block, context[index].seq, signed=own)
                blocks.append(call)
                replies.append(self._result(call, results.get(block.id)))
            elif isinstance(block, ThinkingContent):
                if thinks and (block.thinking.strip() or block.thinking_signature):
                    blocks.append(block)
            elif block.text.strip():
                blocks.append(block)
        if all(isinstance(block, ThinkingContent) for block in blocks):
            return end
        if answer.agent != self.target.agent:
            blocks = [block for block in blocks if not isinstance(block, ThinkingContent)]
            blocks.insert(0, TextContent(text=f"[The agent {answer.agent} answered:]\n"))
        if not self._messages:
            self._messages.append(_said("Continue."))
        self._messages += [replace(answer, content=blocks), *replies]
        return end

    def _safe_call(self, call: ToolCall, seq: int, *, signed: bool) -> ToolCall:
        call_id = call.id
        while call_id in self._call_ids or not _SAFE_ID.fullmatch(call_id):
            call_id = "call_" + sha256(f"{seq}:{call_id}".encode()).hexdigest()[:24]
        self._call_ids.add(call_id)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"
        signature = call.thought_signature if signed else None
        return ToolCall(id=call_id, name=name, arguments=call.arguments, thought_signature=signature)

    def _result(self, call: ToolCall, found: tuple[int, ToolResultMessage] | None) -> ToolResultMessage:
        content: list[Content] = self._content(found[1], found[0]) if found else [TextContent(text="(No result.)")]
        text = "\n".join(block.text for block in content if isinstance(block, TextContent))
        if (shown := clip_tokens(text, self.target.result_limit)) != text:
            content = [TextContent(text=shown), *(block for block in content if isinstance(block, ImageContent))]
        is_error = found[1].is_error if found else True
        return ToolResultMessage(
            tool_call_id=call.id, tool_name=call.name, content=content, is_error=is_error, timestamp=0
        )

    def _content(self, message: UserMessage | ToolResultMessage, index: int) -> list[Content]:
        blind = not self.target.images or index in self._withheld.images
        content: list[Content] = [
            TextContent(text="[An image is left out here.]") if blind and isinstance(block, ImageContent) else block
            for block in message.content
            if isinstance(block, ImageContent) or block.text.strip()
        ]
        return content or [TextContent(text="(Empty.)")]


class RequestCache:
    """What a worker keeps from one of a session's requests for the next. It is safe to throw away."""

    def __init__(self) -> None:
        self._builder: RequestBuilder | None = None

    def builder_for(self, target: Target) -> RequestBuilder:
        if not self._builder or self._builder.target != target:
            self._builder = RequestBuilder(target)
        return self._builder

    def binding_of(self, answer: Iterable[AssistantContent]) -> str | None:
        return self._builder.binding_of(answer) if self._builder else None


def _withheld(context: list[Entry], target: Target) -> _Withheld:
    """A provider may refuse what an entry holds, and would then refuse every later request. So each refusal in a row
    leaves more out: thinking and unanswered images, then all images, then all since the last answer began.

    The fourth leaves out all that came before. If the provider refuses even that, the history was not at fault and
    comes back, until the eighth. Whatever was left out when an answer came stays out.
    """
    withheld = _Withheld()
    for answered_at, refusals in _refusals_in_a_row(context, target):
        count, last = len(refusals), refusals[-1]
        withheld.thinking_before = last
        withheld.images.update(range(answered_at if count == 1 else 0, last))
        if count >= 3:
            withheld.everything.update(range(answered_at if count % 4 else 0, last))

    count = chars = 0
    for index in reversed(range(len(context))):
        if target.images and index not in withheld.images and (images := _images(context[index])):
            count, chars = count + len(images), chars + sum(len(image.data) for image in images)
            if count > MAX_IMAGES or chars > MAX_IMAGE_CHARS:
                withheld.images.add(index)
    return withheld


def _refusals_in_a_row(context: list[Entry], target: Target) -> Iterable[tuple[int, list[int]]]:
    """The places of this model's refusals, grouped by the place of the good answer before them."""
    rows: dict[int, list[int]] = {}
    answered_at = 0
    for index, entry in enumerate(context):
        if not isinstance(answer := entry.message, AssistantMessage):
            continue
        if not failed(answer):
            answered_at = index
        elif answer.error_kind == "rejected" and (answer.api, answer.model) == (target.api, target.model):
            rows.setdefault(answered_at, []).append(index)
    return rows.items()


def _changes_the_past(entry: Entry) -> bool:
    rejected = isinstance(entry.message, AssistantMessage) and entry.message.error_kind == "rejected"
    return rejected or bool(_images(entry))


def _images(entry: Entry) -> list[ImageContent]:
    if isinstance(entry.message, UserMessage | ToolResultMessage):
        return [block for block in entry.message.content if isinstance(block, ImageContent)]
    return []


def _labelled(content: list[Content], actor: str | None) -> list[Content]:
    if not actor:
        return content
    label = f"[{' '.join(actor.split())}]:"
    if isinstance(content[0], TextContent):
        return [TextContent(text=f"{label} {content[0].text}"), *content[1:]]
    return [TextContent(text=label), *content]


def _said(text: str) -> UserMessage:
    return UserMessage(content=[TextContent(text=text)], input_id="", timestamp=0)
