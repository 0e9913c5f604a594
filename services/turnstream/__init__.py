"""Durable LLM agent sessions as a service on NATS JetStream."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnstream.agents import (
        Agent,
        AskApproval,
        Block,
        Budget,
        Capability,
        CommandContext,
        Compaction,
        HookContext,
        Hooks,
        McpServer,
        RemoteTool,
        Retry,
        Storage,
        SyncToolContext,
        Workers,
        command,
        tool,
    )
    from turnstream.client import (
        CancellationToken,
        Client,
        Feed,
        Input,
        InputQueue,
        NatsOptions,
        RunCancelled,
        RunControls,
        RunFailed,
        RunResult,
        Session,
        SessionView,
        connect,
    )
    from turnstream.protocol import events, messages, replies
    from turnstream.protocol.errors import CommandError, ConfigError, TurnstreamError
    from turnstream.protocol.events import SessionPoint
    from turnstream.protocol.messages import ImageContent, TextContent, ToolResult
    from turnstream.protocol.tools import ToolContext, ToolReply
    from turnstream.providers import Model
    from turnstream.runtime import serve

__all__ = [
    "Agent",
    "AskApproval",
    "Block",
    "Budget",
    "CancellationToken",
    "Capability",
    "Client",
    "CommandContext",
    "CommandError",
    "Compaction",
    "ConfigError",
    "Feed",
    "HookContext",
    "Hooks",
    "ImageContent",
    "Input",
    "InputQueue",
    "McpServer",
    "Model",
    "NatsOptions",
    "RemoteTool",
    "Retry",
    "RunCancelled",
    "RunControls",
    "RunFailed",
    "RunResult",
    "Session",
    "SessionPoint",
    "SessionView",
    "Storage",
    "SyncToolContext",
    "TextContent",
    "ToolContext",
    "ToolReply",
    "ToolResult",
    "TurnstreamError",
    "Workers",
    "command",
    "connect",
    "events",
    "messages",
    "replies",
    "serve",
    "tool",
]

# Each name is imported on first use, so that a client or `turnstream --help` does not pay for the services.
_HOMES = {
    ".agents": [
        "Agent",
        "AskApproval",
        "Block",
        "Budget",
        "Capability",
        "CommandContext",
        "Compaction",
        "HookContext",
        "Hooks",
        "McpServer",
        "RemoteTool",
        "Retry",
        "Storage",
        "SyncToolContext",
        "Workers",
        "command",
        "tool",
    ],
    ".client": [
        "CancellationToken",
        "Client",
        "Feed",
        "Input",
        "InputQueue",
        "NatsOptions",
        "RunCancelled",
        "RunControls",
        "RunFailed",
        "RunResult",
        "Session",
        "SessionView",
        "connect",
    ],
    ".protocol.errors": ["CommandError", "ConfigError", "TurnstreamError"],
    ".protocol.events": ["SessionPoint"],
    ".protocol.messages": ["ImageContent", "TextContent", "ToolResult"],
    ".protocol.tools": ["ToolContext", "ToolReply"],
    ".providers": ["Model"],
    ".runtime": ["serve"],
}
_MODULES = ["events", "messages", "replies"]

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            value = import_module(f".protocol.{name}", __name__)
        elif home := next((home for home, names in _HOMES.items() if name in names), None):
            value = getattr(import_module(home, __name__), name)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
