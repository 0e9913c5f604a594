"""The commands that change a session as a whole: its history, its settings, and its end."""

from typing import Any

from turnstream.protocol.commands.base import Allow, Label, Seq, Waitable, Write, command
from turnstream.protocol.events import CompactionResult
from turnstream.protocol.messages import ThinkingLevel
from turnstream.protocol.replies import Created, Done, Redaction
from turnstream.protocol.wire import JsonObject


@command("compact", Done, CompactionResult, tokens=Allow("wait", apart="customInstructions"))
class Compact(Waitable, frozen=True, kw_only=True):
    """Replace the older part of what the model sees with a summary."""

    custom_instructions: str | None = None


@command("rewind", Done, tokens=Allow("wait seq", apart="summarize"))
class Rewind(Waitable, frozen=True, kw_only=True):
    """Take the conversation back to a boundary."""

    seq: Seq
    summarize: bool = False


@command("restore_withheld", Done)
class RestoreWithheld(Write, frozen=True, kw_only=True):
    """Send again whatever was withheld from a model because its provider refused it."""


@command("fork", Created)
class Fork(Write, frozen=True, kw_only=True):
    """Make an independent session from a boundary."""

    seq: Seq | None = None


@command("set_session_name", Done, tokens=Allow("name"))
class SetSessionName(Write, frozen=True, kw_only=True):
    """Set the name. Empty clears it."""

    name: str


@command("set_thinking_level", Done, tokens=Allow("level"))
class SetThinkingLevel(Write, frozen=True, kw_only=True):
    """Set the thinking level of the session's later model calls."""

    level: ThinkingLevel


@command("set_model", Done, tokens=Allow("model"))
class SetModel(Write, frozen=True, kw_only=True):
    """Set the model of the session's later model calls. Empty goes back to the agent's."""

    model: str


@command("set_instructions", Done)
class SetInstructions(Write, frozen=True, kw_only=True):
    """Set the text that follows the agent's own instructions in this session. Empty clears it."""

    instructions: str


@command("set_metadata", Done)
class SetMetadata(Write, frozen=True, kw_only=True):
    """Merge these keys into the session's metadata. `null` removes a key."""

    metadata: JsonObject


@command("set_agent", Done)
class SetAgent(Write, frozen=True, kw_only=True):
    """Move an idle session to another hosted agent."""

    agent: str


@command("append_entry", Done, tokens=Allow("customType data"))
class AppendEntry(Write, frozen=True, kw_only=True):
    """Log a record of your own."""

    custom_type: Label
    data: Any = None


@command("redact", Redaction)
class Redact(Waitable, frozen=True, kw_only=True):
    """Erase something from the session, its forks and its sub-agents, and put `replacement` in its place.

    Give one of `text` (every occurrence), `seq` (that message's content) and `path` (every version of that file).
    """

    text: str | None = None
    seq: Seq | None = None
    path: str | None = None
    replacement: str = "[redacted]"
    actor: Label | None = None
    reason: str | None = None


@command("close", Done, tokens=Allow("wait"))
class Close(Waitable, frozen=True, kw_only=True):
    """Abort what is in progress, and refuse new runs."""


@command("delete", Done, tokens=Allow("wait"))
class Delete(Waitable, frozen=True, kw_only=True):
    """Erase the session, and its events on the feed."""

    include_forks: bool = False
