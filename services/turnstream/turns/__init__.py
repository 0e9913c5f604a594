"""The turns service: runs an agent's model calls, tools, hooks, shell and slash commands."""

from turnstream.turns.service import serve_turns

__all__ = ["serve_turns"]
