"""What defines an agent: tools, capabilities, hooks and configuration."""

from turnstream.agents.calling.context import SessionContext
from turnstream.agents.definition.agent import Agent, Budget, Compaction, Retry
from turnstream.agents.definition.capabilities import Capability, CommandContext, command
from turnstream.agents.definition.config import Config, Storage, Tenants, Workers
from turnstream.agents.definition.config_file import load_config
from turnstream.agents.definition.hooks import AskApproval, Block, HookContext, HookRunner, Hooks
from turnstream.agents.hosting.hosted import HostedAgent, host
from turnstream.agents.mcp.server import McpServer
from turnstream.agents.tools.functions import SyncToolContext, tool
from turnstream.agents.tools.remote import RemoteTool, fetch_guest
from turnstream.agents.tools.results import as_reply
from turnstream.protocol.tools import GuestGone

__all__ = [
    "Agent",
    "AskApproval",
    "Block",
    "Budget",
    "Capability",
    "CommandContext",
    "Compaction",
    "Config",
    "GuestGone",
    "HookContext",
    "HookRunner",
    "Hooks",
    "HostedAgent",
    "McpServer",
    "RemoteTool",
    "Retry",
    "SessionContext",
    "Storage",
    "SyncToolContext",
    "Tenants",
    "Workers",
    "as_reply",
    "command",
    "fetch_guest",
    "host",
    "load_config",
    "tool",
]
