"""The answer being built, as a provider sees it."""

from typing import Literal, Protocol

from turnstream.protocol.messages import (
    AnswerPart,
    AssistantContent,
    ProviderStep,
    TextContent,
    ThinkingContent,
    Usage,
    interleaved,
)
from turnstream.protocol.wire import JsonObject, encode
from turnstream.providers.blocks import BlockWriter, Publish
from turnstream.providers.models import Model


class Payer(Protocol):
    """Whoever a draft's calls are made for."""

    async def admit(self, model: Model) -> None:
        """Raise NotAdmitted if the call must not be sent."""

    def charge(self, usage: Usage) -> None:
        """Take note of a call that has ended."""


class Draft:
    """What a provider writes its answer to. Watchers see each part as soon as it is written.

    Set `usage` so that budgets and prices can count the answer, and `stop_reason` to "length" if it was cut off,
    to "refused" if its text is a refusal, or to "paused" if the model is to be asked again to go on.
    """

    def __init__(self, _publish: Publish | None = None, /) -> None:
        self.usage = Usage()
        self.stop_reason: Literal["stop", "length", "toolUse", "paused", "refused"] = "stop"
        self._writer = BlockWriter(_publish)  # Dialects write to this, since they stream blocks in any order.
        self._answered_by: Model | None = None  # The model whose answer, or whose failure, this is.
        self._errors: list[tuple[Model, str]] = []  # Of each model that failed before it had written anything.
        self._payer: Payer | None = None
        self._taken = False  # The server has begun to work on the request, though it may have written nothing.

    def content(self) -> list[AssistantContent]:
        """The answer so far. Valid at any time, also after a cancellation or a failure."""
        return self._writer.content()

    def parts(self) -> list[AnswerPart]:
        """The content, and in their places the steps that the provider took itself."""
        return interleaved(self.content(), self._writer.steps)

    async def add(self, part: AnswerPart) -> None:
        """Write one whole part with all that it carries, such as a signature or citations."""
        writer = self._writer
        if isinstance(part, ProviderStep):
            writer.add_step(part.name, part.data, call_id=part.call_id, result_of=part.result_of)
            await writer.flush()
            return
        if isinstance(part, TextContent):
            block, text, signature = writer.begin("text", commentary=part.commentary), part.text, part.text_signature
            for citation in part.citations or ():
                writer.cite(block, citation.url, citation.title, citation.text)
        elif isinstance(part, ThinkingContent):
            block, text, signature = writer.begin("thinking"), part.thinking, part.thinking_signature
            block.redacted = part.redacted
        else:
            block, signature = writer.begin("toolcall", id=part.id, name=part.name), part.thought_signature
            text = part.invalid_arguments or encode(part.arguments).decode()
        writer.write(block, text)
        writer.sign(block, signature)
        writer.close(block)
        await writer.flush()

    async def say(self, text: str) -> None:
        self._writer.add("text", text)
        await self._writer.flush()

    async def think(self, text: str) -> None:
        self._writer.add("thinking", text)
        await self._writer.flush()

    async def call(self, name: str, arguments: JsonObject | str, *, id: str = "") -> None:
        """Write one whole call. A string stands for the arguments exactly as a model sent them."""
        block = self._writer.begin("toolcall", id=id, name=name)
        self._writer.write(block, arguments if isinstance(arguments, str) else encode(arguments).decode())
        self._writer.close(block)
        await self._writer.flush()

    def _finish(self) -> None:
        """End the answer. Only an answer that arrived whole is finished."""
        self._writer.finish()
        texts = self._writer.texts
        if self._writer.has_calls:
            self.stop_reason = "length" if self.stop_reason == "length" else "toolUse"
        elif self.stop_reason in ("stop", "toolUse"):
            # A model that has only commented on its work has yet to answer.
            self.stop_reason = "paused" if texts and all(text.commentary for text in texts) else "stop"


def token_usage(*, input: int, output: int, cache_read: int = 0, cache_write: int = 0) -> Usage:
    """Usage with its total. A server's figure that cannot be true counts as not reported."""
    counts = [tokens if 0 <= tokens < 2**40 else 0 for tokens in (input, output, cache_read, cache_write)]
    return Usage(
        input=counts[0], output=counts[1], cache_read=counts[2], cache_write=counts[3], total_tokens=sum(counts)
    )
