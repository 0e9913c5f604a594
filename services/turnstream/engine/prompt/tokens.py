"""Estimates of size, for where no provider has counted."""

from collections.abc import Iterable

from turnstream.protocol.messages import (
    AssistantContent,
    AssistantMessage,
    BashExecutionMessage,
    BranchSummaryMessage,
    CompactionSummaryMessage,
    Content,
    File,
    ImageContent,
    Message,
    TextContent,
    ThinkingContent,
    ToolCall,
    UserMessage,
)
from turnstream.protocol.wire import clip, encode

CHARS_PER_TOKEN = 4
IMAGE_TOKENS = 1_200
MIN_PDF_TOKENS, MAX_PDF_TOKENS = 1_500, 20_000
MAX_STEP_TOKENS = 25_000  # More than this is a picture or a file, whose bytes say little about its tokens.
TOOL_FRAME_TOKENS = 16  # What a tool costs beyond its name, description and schema.


def failed(message: AssistantMessage) -> bool:
    return message.stop_reason in ("error", "aborted")


def thinking_goes_back(answer: AssistantMessage) -> bool:
    """Chat Completions takes thinking back only with the calls that it led to."""
    return answer.api != "openai-chat" or bool(answer.tool_calls)


def weight(text: str) -> int:
    """The length of English that costs as many tokens. A Cyrillic letter counts 1.5, and a Chinese character 3."""
    if text.isascii():
        return len(text)
    return len(text.encode("ascii", "ignore")) + (len(text.encode()) - len(text)) * 3 // 2


def chars_within(text: str, limit_weight: int) -> int:
    """How many characters of a text like this one weigh no more than the limit."""
    return limit_weight * len(text) // weight(text) if text else limit_weight


def clip_tokens(text: str, limit_tokens: int) -> str:
    return clip(text, chars_within(text, limit_tokens * CHARS_PER_TOKEN))


def files_limit(result_limit: int) -> int:
    """The most tokens that a model is shown of one message's text files, which is most of its window."""
    return result_limit * 3 // 2


def file_share(files: Iterable[File], limit_tokens: int) -> int:
    """The most tokens of each text file, if together they have this many. Only the largest are cut."""
    sizes = sorted(tokens_in(file.text) + 1 for file in files if not file.is_pdf)
    left = limit_tokens
    for done, size in enumerate(sizes):
        if size > (share := left // (len(sizes) - done)):
            return share
        left -= size
    return limit_tokens


def tokens_in(text: str) -> int:
    return weight(text) // CHARS_PER_TOKEN


def estimate(message: Message) -> int:
    """A message's tokens; 0 for one that the model is never sent."""
    match message:
        case AssistantMessage() if failed(message):
            chars = 0
        case AssistantMessage() if not thinking_goes_back(message):
            chars = weight(message.text)
        case AssistantMessage(provider_steps=[*steps]) if message.api != "openai-chat":  # Chat takes none back.
            sizes = [min(len(encode(step.data)), MAX_STEP_TOKENS * CHARS_PER_TOKEN) for step in steps]
            chars = sum(map(_chars, message.content)) + sum(sizes)
        case BashExecutionMessage():
            chars = 0 if message.exclude_from_context else weight(message.command) + weight(message.output)
        case CompactionSummaryMessage() | BranchSummaryMessage():
            chars = weight(message.summary)
        case UserMessage(files=[*files]):
            chars = sum(map(_chars, message.content)) + sum(map(_file_chars, files))
        case _:
            chars = sum([_chars(block) for block in message.content])
    return -(-chars // CHARS_PER_TOKEN)


def _file_chars(file: File) -> int:
    """A PDF's size says little about its pages, so this is rough until the provider has counted."""
    if not file.is_pdf:
        return file._size
    return min(max(file._size // 40, MIN_PDF_TOKENS), MAX_PDF_TOKENS) * CHARS_PER_TOKEN


def _chars(block: Content | AssistantContent) -> int:
    match block:
        case TextContent():
            return weight(block.text)
        case ThinkingContent():
            return weight(block.thinking)
        case ToolCall():
            return len(block.name) + weight(encode(block.arguments).decode())
        case ImageContent():
            return IMAGE_TOKENS * CHARS_PER_TOKEN
