"""The blocks of an answer as they are streamed, and the updates that tell watchers about them.

Whatever order a server streams in, watchers see one block at a time: its start, its deltas, its end. A new block
ends the one before it, unless that is a call whose arguments are still coming; then the new block waits, unseen.

Dialects write, and `flush` after each network read, with no await in between. So no other task can see content that
was not published.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import AssistantMessageEvent, UpdateType
from turnstream.protocol.limits import MAX_NAME_CHARS
from turnstream.protocol.messages import (
    AssistantContent,
    Citation,
    ProviderStep,
    TextContent,
    ThinkingContent,
    ToolCall,
)
from turnstream.protocol.wire import JsonObject, clip, encode, parse_object, valid_json, valid_text
from turnstream.providers.errors import ModelError

MAX_ANSWER_CHARS = 4_000_000
MAX_BLOCKS = 2_000
MAX_DELTA_CHARS = 16_000
MAX_QUOTED_CHARS = 2_000

Kind = Literal["text", "thinking", "toolcall"]
Publish = Callable[[list[AssistantMessageEvent]], Awaitable[None]]


@dataclass(slots=True, eq=False)
class Block:
    kind: Kind
    id: str = ""
    name: str = ""
    signature: str = ""
    redacted: bool = False
    commentary: bool = False
    citations: dict[Citation, None] = field(default_factory=dict)  # A set that keeps its order.
    closed: bool = False
    parts: list[str] = field(default_factory=list)
    half_pair: str = ""  # A high surrogate, kept until the next delta brings the other half.

    def can_start(self) -> bool:
        return self.kind != "toolcall" or bool(self.name) or self.closed

    def is_whole_call(self) -> bool:
        last = next((part for part in reversed(self.parts) if not part.isspace()), "")
        return last.rstrip().endswith("}") and _arguments("".join(self.parts)) is not None

    def content(self) -> AssistantContent:
        text, signature = "".join(self.parts), self.signature or None
        if self.kind == "text":
            return TextContent(
                text=text, citations=list(self.citations) or None, commentary=self.commentary, text_signature=signature
            )
        if self.kind == "thinking":
            return ThinkingContent(thinking=text, thinking_signature=signature, redacted=self.redacted)
        arguments = _arguments(text)
        return ToolCall(
            id=self.id,
            name=self.name,
            arguments=arguments or {},
            invalid_arguments=clip(text, MAX_QUOTED_CHARS) if arguments is None else None,
            thought_signature=signature,
        )


class BlockWriter:
    def __init__(self, publish: Publish | None) -> None:
        self.progress = 0  # Grows with all that the model writes, and so bounds it too.
        self.on_flush: list[Callable[[], None]] = []
        self.steps: list[ProviderStep] = []
        self._publish = publish
        self._blocks: list[Block] = []
        self._started = 0
        self._open: Block | None = None
        self._deltas: list[str] = []
        self._updates: list[AssistantMessageEvent] = []

    def content(self) -> list[AssistantContent]:
        return [block.content() for block in self._blocks[: self._started]]

    @property
    def open_arguments(self) -> str | None:
        """The argument text so far of the call that is being streamed."""
        return "".join(self._open.parts) if self._open and self._open.kind == "toolcall" else None

    def add(self, kind: Literal["text", "thinking"], delta: str | None) -> None:
        """Go on with the last block if it is of this kind, or else begin one."""
        if delta:
            self.write(self.current(kind), delta)

    def current(self, kind: Kind) -> Block:
        last = self._blocks[-1] if self._blocks else None
        return last if last and last.kind == kind and not last.closed else self.begin(kind)

    def begin(self, kind: Kind, *, id: str = "", name: str = "", commentary: bool = False) -> Block:
        if len(self._blocks) >= MAX_BLOCKS:
            raise _too_large(f"{MAX_BLOCKS:,} blocks")
        block = Block(kind, commentary=commentary)
        self._blocks.append(block)
        self.progress += 1
        self.identify(block, id=id, name=name)
        return block

    def identify(self, block: Block, *, id: str, name: str) -> None:
        """Fill in what a call lacks. It is not shown until it has a name, or is closed."""
        block.id = block.id or valid_text(id[:MAX_NAME_CHARS])
        if not block.name:
            block.name = valid_text(name[:MAX_NAME_CHARS])
            self._advance()

    def write(self, block: Block, delta: str | None) -> None:
        if not delta:
            return
        self.count(delta)
        delta, block.half_pair = block.half_pair + delta, ""
        if "\ud800" <= delta[-1] <= "\udbff":
            delta, block.half_pair = delta[:-1], delta[-1]
        self._append(block, delta)

    def sign(self, block: Block, signature: str | None) -> None:
        """Add to a block's opaque reasoning data, which no update carries."""
        if signature:
            self.count(signature)
            block.signature += valid_text(signature)

    def cite(self, block: Block, url: object, title: object, text: object = None) -> None:
        """Add a source to a text block, once. Whatever a server sent that is no text counts as absent."""
        url, title, text = (valid_text(one) if one and isinstance(one, str) else None for one in (url, title, text))
        if url and not url.lower().startswith(("https://", "http://")):  # A page will make a link of it.
            url, title = None, title or url
        citation = Citation(url=url, title=title, text=text)
        if (url or title or text) and citation not in block.citations:
            self.count(encode(citation).decode())
            block.citations[citation] = None

    def add_step(
        self, name: str, data: JsonObject, *, call_id: object = None, result_of: object = None, at: int | None = None
    ) -> None:
        """Keep something that the provider did itself. It follows `at` blocks, or else all those so far."""
        if len(self.steps) >= MAX_BLOCKS:
            raise _too_large(f"{MAX_BLOCKS:,} steps")
        step = ProviderStep(
            name=valid_text(name[:MAX_NAME_CHARS]),
            data=valid_json(data),
            at=self.block_count if at is None else at,
            call_id=valid_text(str(call_id)) if call_id else None,
            result_of=valid_text(str(result_of)) if result_of else None,
        )
        self.count(encode(step).decode())
        self.steps.append(step)

    def close(self, block: Block) -> None:
        """Say that nothing more comes for this block."""
        block.closed = True
        self._advance()

    def finish(self) -> None:
        """Close every block."""
        for block in self._blocks:
            block.closed = True
        self._advance()

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    @property
    def texts(self) -> list[Block]:
        return [block for block in self._blocks if block.kind == "text"]

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "toolcall" for block in self._blocks)

    async def flush(self) -> None:
        """Publish what was written since the last flush."""
        for notify in self.on_flush:
            notify()
        self._join_deltas()
        updates, self._updates = self._updates, []
        if updates and self._publish:
            try:
                await self._publish(updates)
            except Exception as error:
                message = f"The answer could not be passed on: {error!r}. Try again."
                raise ModelError("transient", message, unavailable=False) from error

    def count(self, text: str) -> None:
        """Note output, as progress and against the limit. `write` and `sign` do it themselves."""
        self.progress += len(text)
        if self.progress > MAX_ANSWER_CHARS:
            raise _too_large(f"{MAX_ANSWER_CHARS:,} characters")

    def _append(self, block: Block, text: str) -> None:
        if text := valid_text(text):
            block.parts.append(text)
            if block is self._open:
                self._deltas.append(text)

    def _advance(self) -> None:
        """End the open block and start the next, for as long as that is possible."""
        while True:
            has_next = self._started < len(self._blocks) and self._blocks[self._started].can_start()
            if block := self._open:
                if not (block.closed or (has_next and (block.kind != "toolcall" or block.is_whole_call()))):
                    return
                self._append(block, block.half_pair)
                self._join_deltas()
                self._update(block, "end")
                block.closed, block.half_pair, self._open = True, "", None
            if not has_next:
                return
            block = self._open = self._blocks[self._started]
            self._started += 1
            if block.kind == "toolcall":
                self._update(block, "start", id=block.id, tool_name=block.name)
            else:
                self._update(block, "start", commentary=block.commentary)
            self._deltas += block.parts

    def _join_deltas(self) -> None:
        if self._deltas and self._open:
            text = "".join(self._deltas)
            self._deltas.clear()
            for start in range(0, len(text), MAX_DELTA_CHARS):
                self._update(self._open, "delta", delta=text[start : start + MAX_DELTA_CHARS])

    def _update(self, block: Block, step: str, **fields: Any) -> None:
        kind = cast(UpdateType, f"{block.kind}_{step}")
        self._updates.append(AssistantMessageEvent(type=kind, content_index=self._started - 1, **fields))


def _arguments(text: str) -> JsonObject | None:
    try:
        return {} if text.strip() == "null" else parse_object(text)
    except CommandError:
        return None


def _too_large(limit: str) -> ModelError:
    message = f"The model's answer passed {limit}. Ask for less, or lower the model's max_tokens."
    return ModelError("final", message, unavailable=False)
