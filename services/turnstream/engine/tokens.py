"""Estimates of size, for where no provider has counted."""

from turnstream.protocol.messages import (
    AssistantContent,
    AssistantMessage,
    BashExecutionMessage,
    BranchSummaryMessage,
    CompactionSummaryMessage,
    Content,
    ImageContent,
    Message,
    TextContent,
    ThinkingContent,
    ToolCall,
)
from turnstream.protocol.wire import encode

CHARS_PER_TOKEN = 4
IMAGE_TOKENS = 1_200


def failed(message: AssistantMessage) -> bool:
    return message.stop_reason in ("error", "aborted")


def estimate(message: Message) -> int:
    """A message's tokens; 0 for one that the model is never sent."""
    match message:
        case AssistantMessage() if failed(message):
            chars = 0
        case BashExecutionMessage():
            chars = 0 if message.exclude_from_context else len(message.command) + len(message.output)
        case CompactionSummaryMessage() | BranchSummaryMessage():
            chars = len(message.summary)
        case _:
            chars = sum([_chars(block) for block in message.content])
    return -(-chars // CHARS_PER_TOKEN)


def _chars(block: Content | AssistantContent) -> int:
    match block:
        case TextContent():
            return len(block.text)
        case ThinkingContent():
            return len(block.thinking)
        case ToolCall():
            return len(block.name) + len(encode(block.arguments))
        case ImageContent():
            return IMAGE_TOKENS * CHARS_PER_TOKEN
