"""Messages and their content."""

import io
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import field
from msgspec.structs import asdict, replace

from turnstream.protocol.formats import since
from turnstream.protocol.tolerant import fallback
from turnstream.protocol.wire import JsonObject, Wire

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
StopReason = Literal["pending", "stop", "length", "toolUse", "error", "aborted"]
QueueMode = Literal["all", "one-at-a-time"]

ErrorKind = Literal["transient", "overflow", "rejected", "final"]
"""Why a model call failed. `rejected` is final too: the provider objected to what the request held."""

Incomplete = Literal["length", "refused", "empty"]
"""Why an answer is no result: the output limit cut it off, the model refused, or it has no text."""

INCOMPLETE_WORDS: dict[str, str] = {
    "length": "The answer was cut off by the output limit.",
    "refused": "The model refused to answer.",
    "empty": "The model's answer had no text.",
}

PDF = "application/pdf"
IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
"""The types of image that every vendor reads, each with a pattern for its first bytes."""
IMAGE_TYPES = tuple(IMAGE_SIGNATURES)

# Readers pass over a kilobyte of anything before the header. To be told from text that speaks of PDFs, or an archive
# that holds one, such a file must have its first object next, after nothing but comments.
_PDF_START = re.compile(
    rb"(?s)(\xef\xbb\xbf)?\s*%PDF-|(?!PK\x03\x04).{1,1024}%PDF-[\d.]+\s*(%[^\r\n]*+\s*)*\d+\s+\d+\s+obj"
)

COST_DIGITS = 12  # Far finer than the price of a token, and coarse enough to hide the noise of adding floats.


class _Block(Wire, frozen=True, kw_only=True, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Citation(Wire, frozen=True, kw_only=True):
    """A source of what a model wrote. `text` is the passage of the source, if the provider quotes one."""

    url: str | None = None
    title: str | None = None
    text: str | None = None


class TextContent(_Block, frozen=True, kw_only=True, tag="text"):
    """Text. `commentary` is what a model says about its work on the way to its answer."""

    type: ClassVar[Literal["text"]]
    text: str
    citations: Annotated[list[Citation] | None, since(1)] = None
    commentary: Annotated[bool, since(1)] = False
    text_signature: Annotated[str | None, since(1)] = None


class ImageContent(_Block, frozen=True, kw_only=True, tag="image"):
    """An image, with `data` in base64."""

    type: ClassVar[Literal["image"]]
    data: str
    mime_type: str


class ThinkingContent(_Block, frozen=True, kw_only=True, tag="thinking"):
    """Reasoning. The signature is opaque, and valid only for the model that made it."""

    type: ClassVar[Literal["thinking"]]
    thinking: str
    thinking_signature: str | None = None
    redacted: bool = False


class ToolCall(_Block, frozen=True, kw_only=True, tag="toolCall"):
    """A call. If the model's arguments were no JSON object, `invalidArguments` quotes them and it is not run."""

    type: ClassVar[Literal["toolCall"]]
    id: str
    name: str
    arguments: JsonObject
    invalid_arguments: str | None = None
    thought_signature: str | None = None


@fallback
class UnknownContent(_Block, frozen=True, kw_only=True):
    """A block of a type that is newer than this client. `type` and `raw` are as they came."""


Content = TextContent | ImageContent
AssistantContent = TextContent | ThinkingContent | ToolCall


class ProviderStep(Wire, frozen=True, kw_only=True):
    """Something that the provider did itself, such as a web search. `data` is in the provider's own form.

    It came after `at` blocks of the answer's content. A step with `callId` awaits one with that `resultOf`, which may
    be in the next answer. Steps are no blocks, so that a reader which does not know them still reads the content.
    """

    name: str
    data: JsonObject
    at: int = field(default_factory=int)
    call_id: str | None = None
    result_of: str | None = None


AnswerPart = AssistantContent | ProviderStep


def interleaved(content: Sequence[AssistantContent], steps: Sequence[ProviderStep]) -> list[AnswerPart]:
    """An answer's blocks and steps, in the order in which they came."""
    parts: list[AnswerPart] = [*content]
    for count, step in enumerate(steps):
        parts.insert(step.at + count, step)
    return parts


def text_of(content: Iterable[Content | AssistantContent]) -> str:
    """The text of the blocks. Commentary counts only if nothing else was said."""
    texts = [block for block in content if isinstance(block, TextContent)]
    return "".join([block.text for block in texts if not block.commentary] or [block.text for block in texts])


def is_pdf(data: bytes) -> bool:
    return bool(_PDF_START.match(data[:4_096]))


class Extracted(Wire, frozen=True, kw_only=True):
    """The text that was taken from a file. `note` says what it lacks, or what had to be guessed."""

    text: str
    note: str | None = None


class File(Wire, frozen=True, kw_only=True):
    """A PDF, text or an office file, with its bytes as `data`, in base64.

    The service corrects `mimeType` by the content. It sets `extracted` unless the file is a PDF or text in UTF-8.

    In a workspace it also sets `path` and `size`, and a file may be of any type. Then a large one has no `data`, and
    its `extracted` only says where it is.
    """

    data: str
    mime_type: str
    name: str
    extracted: Annotated[Extracted | None, since(3)] = None
    path: Annotated[str | None, since(3)] = None
    size: Annotated[int | None, since(1)] = None

    @classmethod
    def of(cls, name: str | Path, content: bytes | str) -> Self:
        """A file with this content. It is taken for a PDF or text, until the service has read it."""
        data = content.encode() if isinstance(content, str) else content
        mime_type = PDF if is_pdf(data) else "text/plain"
        return cls(data=b64encode(data).decode(), mime_type=mime_type, name=Path(name).name)

    @property
    def is_pdf(self) -> bool:
        """Whether it goes to a model as a PDF."""
        return self.mime_type == PDF and bool(self.data)

    @property
    def text(self) -> str:
        """The text of a file that is no PDF. It must be in UTF-8, or the service must have read it."""
        if self.extracted:
            return self.extracted.text
        return io.TextIOWrapper(io.BytesIO(b64decode(self.data)), "utf-8-sig", "replace").read()

    @property
    def _size(self) -> int:
        """About how many bytes a model is given, found without decoding them."""
        return len(self.extracted.text.encode()) if self.extracted else len(self.data) * 3 // 4


class Usage(Wire, frozen=True, kw_only=True):
    """Tokens. `input` leaves out the cached ones. `cost` is absent unless a model with a price was used.

    `estimated` says that a provider gave no figure for some of them, so turnstream counted what was sent and streamed.
    """

    # A default that comes from a factory is written out, so each count is on the wire even when it is 0.
    input: int = field(default_factory=int)
    output: int = field(default_factory=int)
    cache_read: int = field(default_factory=int)
    cache_write: int = field(default_factory=int)
    total_tokens: int = field(default_factory=int)
    cost: Annotated[float | None, since(1)] = None
    estimated: Annotated[bool, since(1)] = False

    def __add__(self, other: "Usage") -> "Usage":
        priced = self.cost is not None or other.cost is not None
        return Usage(
            input=self.input + other.input,
            output=self.output + other.output,
            cache_read=self.cache_read + other.cache_read,
            cache_write=self.cache_write + other.cache_write,
            total_tokens=self.total_tokens + other.total_tokens,
            cost=round((self.cost or 0.0) + (other.cost or 0.0), COST_DIGITS) if priced else None,
            estimated=self.estimated or other.estimated,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        negated: dict[str, Any] = {name: value and -value for name, value in asdict(other).items()}
        return self + Usage(**negated | {"estimated": False})


class ToolResult(Wire, frozen=True, kw_only=True):
    """What a tool gave. The model reads `content`; `details` is for programs.

    `written` is what a customer is shown in place of `content`, where that is a user's reply which a hook has changed.
    """

    content: list[Content]
    details: Any = None
    written: Annotated[list[Content] | None, since(1)] = None

    @property
    def text(self) -> str:
        return text_of(self.content)


class _Message(Wire, frozen=True, kw_only=True, tag_field="role"):
    timestamp: int
    seq: int | None = None  # Set by get_messages alone.

    @property
    def role(self) -> str:
        """Each subclass declares its own as a literal, so that a type checker tells messages apart by it."""
        return str(self.__struct_config__.tag)


class UserMessage(_Message, frozen=True, kw_only=True, tag="user"):
    role: ClassVar[Literal["user"]]
    content: list[Content]
    input_id: str
    actor: str | None = None
    metadata: JsonObject | None = None
    files: Annotated[list[File] | None, since(2)] = None

    @property
    def text(self) -> str:
        return text_of(self.content)


class ModelFailure(Wire, frozen=True, kw_only=True):
    """Why a model gave no answer, so that another was asked."""

    model: str
    error_message: str


class AssistantMessage(_Message, frozen=True, kw_only=True, tag="assistant"):
    """A model's answer. `binding` is a digest of the request that its signed thinking belongs to.

    After one that is `paused`, the model goes on in the next turn.
    """

    role: ClassVar[Literal["assistant"]]
    content: list[AssistantContent]
    api: str
    model: str
    agent: str
    usage: Usage
    stop_reason: StopReason
    error_message: str | None = None
    error_kind: ErrorKind | None = None
    binding: str | None = None
    agent_version: Annotated[str | None, since(1)] = None
    request_hash: Annotated[str | None, since(1)] = None
    incomplete: Annotated[Incomplete | None, since(1)] = None
    paused: Annotated[bool, since(3)] = False
    provider_steps: Annotated[list[ProviderStep] | None, since(3)] = None
    passed_over: Annotated[list[ModelFailure] | None, since(1)] = None

    @property
    def text(self) -> str:
        return text_of(self.content)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]

    @property
    def citations(self) -> list[Citation]:
        return [one for block in self.content if isinstance(block, TextContent) for one in block.citations or ()]


def parts_of(answer: AssistantMessage) -> list[AnswerPart]:
    return interleaved(answer.content, answer.provider_steps or ())


def with_parts(answer: AssistantMessage, parts: Iterable[AnswerPart]) -> AssistantMessage:
    content: list[AssistantContent] = []
    steps: list[ProviderStep] = []
    for part in parts:
        if isinstance(part, ProviderStep):
            steps.append(replace(part, at=len(content)))
        else:
            content.append(part)
    return replace(answer, content=content, provider_steps=steps or None)


class ToolResultMessage(_Message, frozen=True, kw_only=True, tag="toolResult"):
    role: ClassVar[Literal["toolResult"]]
    tool_call_id: str
    tool_name: str
    content: list[Content]
    is_error: bool
    details: Any = None
    written: Annotated[list[Content] | None, since(1)] = None

    @property
    def text(self) -> str:
        return text_of(self.content)


class BashExecutionMessage(_Message, frozen=True, kw_only=True, tag="bashExecution"):
    role: ClassVar[Literal["bashExecution"]]
    command: str
    output: str
    cancelled: bool
    truncated: bool
    exit_code: int | None = None
    exclude_from_context: bool = False


class CompactionSummaryMessage(_Message, frozen=True, kw_only=True, tag="compactionSummary"):
    role: ClassVar[Literal["compactionSummary"]]
    summary: str
    tokens_before: int


class BranchSummaryMessage(_Message, frozen=True, kw_only=True, tag="branchSummary"):
    role: ClassVar[Literal["branchSummary"]]
    summary: str


@fallback
class UnknownMessage(_Message, frozen=True, kw_only=True):
    """A message of a role that is newer than this client. `role` and `raw` are as they came."""

    timestamp: int = 0


ModelMessage = UserMessage | AssistantMessage | ToolResultMessage
"""The roles that a provider is sent."""

Message = ModelMessage | BashExecutionMessage | CompactionSummaryMessage | BranchSummaryMessage
