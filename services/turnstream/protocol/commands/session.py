"""The commands that change a session as a whole: its history, its settings, and its end."""

from typing import Any

from turnstream.protocol.commands.base import Label, Seq, Waitable, Write
from turnstream.protocol.messages import ThinkingLevel
from turnstream.protocol.wire import JsonObject


class Compact(Waitable, frozen=True, kw_only=True):
    """Replace the older part of what the model sees with a summary."""

    custom_instructions: str | None = None


class Rewind(Waitable, frozen=True, kw_only=True):
    """Take the conversation back to a boundary."""

    seq: Seq
    summarize: bool = False


class RestoreWithheld(Write, frozen=True, kw_only=True):
    """Send again whatever was withheld from a model because its provider refused it."""


class Fork(Write, frozen=True, kw_only=True):
    """Make an independent session from a boundary."""

    seq: Seq | None = None


class SetSessionName(Write, frozen=True, kw_only=True):
    """Set the name. Empty clears it."""

    name: str


class SetThinkingLevel(Write, frozen=True, kw_only=True):
    """Set the thinking level of the session's later model calls."""

    level: ThinkingLevel


class SetModel(Write, frozen=True, kw_only=True):
    """Set the model of the session's later model calls. Empty goes back to the agent's."""

    model: str


class SetInstructions(Write, frozen=True, kw_only=True):
    """Set the text that follows the agent's own instructions in this session. Empty clears it."""

    instructions: str


class SetMetadata(Write, frozen=True, kw_only=True):
    """Merge these keys into the session's metadata. `null` removes a key."""

    metadata: JsonObject


class SetAgent(Write, frozen=True, kw_only=True):
    """Move an idle session to another hosted agent."""

    agent: str


class AppendEntry(Write, frozen=True, kw_only=True):
    """Log a record of your own."""

    custom_type: Label
    data: Any = None


class Close(Waitable, frozen=True, kw_only=True):
    """Abort what is in progress, and refuse new runs."""


class Delete(Waitable, frozen=True, kw_only=True):
    """Erase the session, and its events on the feed."""

    include_forks: bool = False
