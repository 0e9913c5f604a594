"""What defines an agent: tools, capabilities, hooks and configuration."""

from turnstream.agents.agent import Agent, Budget, Compaction, Retry
from turnstream.agents.capabilities import Capability, CommandContext, command
from turnstream.agents.config import Config, Storage, Tenants, Workers
from turnstream.agents.config_file import load_config
from turnstream.agents.context import SessionContext
from turnstream.agents.functions import SyncToolContext, tool
from turnstream.agents.hooks import AskApproval, Block, HookContext, HookRunner, Hooks
from turnstream.agents.hosted import HostedAgent, host
from turnstream.agents.mcp_server import McpServer
from turnstream.agents.remote import RemoteTool, fetch_guest
from turnstream.agents.results import as_reply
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
