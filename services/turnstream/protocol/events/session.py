"""The events of a session as a whole: how it begins and ends, and its settings."""

from typing import Annotated, Any, ClassVar

from turnstream.protocol.events.base import LoggedEvent
from turnstream.protocol.formats import since
from turnstream.protocol.messages import ModelMessage, ThinkingLevel
from turnstream.protocol.views import a_message, shown, shown_in_log
from turnstream.protocol.wire import JsonObject, Wire


class SessionPoint(Wire, frozen=True, kw_only=True):
    """An immutable prefix of a session's log."""

    session_id: str
    seq: int


class SpawnedBy(Wire, frozen=True, kw_only=True):
    """The call that made a sub-agent's session."""

    session_id: str
    tool_call_id: str


class CustomEntry(Wire, frozen=True, kw_only=True, tag_field="type", tag="custom"):
    custom_type: str
    data: Any = None


@shown_in_log("entry")
class EntryAppended(LoggedEvent, frozen=True, kw_only=True, tag="entry_appended"):
    """An extension's own record, which the model never sees."""

    entry: CustomEntry


@shown("name")
class SessionInfoChanged(LoggedEvent, frozen=True, kw_only=True, tag="session_info_changed"):
    """The name was set, or, if absent, cleared."""

    name: str | None = None


@shown_in_log("level")
class ThinkingLevelChanged(LoggedEvent, frozen=True, kw_only=True, tag="thinking_level_changed"):
    """The session's thinking level changed."""

    level: ThinkingLevel


@shown("agent name", log="key metadata spawnedBy tenant instructions")
class SessionCreated(LoggedEvent, frozen=True, kw_only=True, tag="session_created"):
    """The first event of every log. With `memory`, the log is a memory's, and `key` is its name."""

    agent: str
    name: str | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    spawned_by: Annotated[SpawnedBy | None, since(2)] = None
    tenant: Annotated[str | None, since(2)] = None
    instructions: Annotated[str | None, since(2)] = None
    memory: Annotated[bool, since(3)] = False


@shown()
class SessionClosed(LoggedEvent, frozen=True, kw_only=True, tag="session_closed"):
    """The session takes no more runs."""


@shown_in_log("parent")
class SessionForked(LoggedEvent, frozen=True, kw_only=True, tag="session_forked"):
    """The first event of a fork's own. Those before it are the parent's, unchanged."""

    parent: SessionPoint


@shown_in_log("source")
class SessionImported(LoggedEvent, frozen=True, kw_only=True, tag="session_imported"):
    """The events before this one came from an exported file."""

    source: SessionPoint


@shown(message=a_message)
class MessageImported(LoggedEvent, frozen=True, kw_only=True, tag="message_imported"):
    """A message of the history that the session was created with."""

    since_format: ClassVar[int] = 2

    message: ModelMessage


@shown(log="head hash")
class SessionDeleted(LoggedEvent, frozen=True, kw_only=True, tag="session_deleted"):
    """All that remains of a session: its last seq and hash before this event."""

    head: int
    hash: str


@shown_in_log("model")
class ModelChanged(LoggedEvent, frozen=True, kw_only=True, tag="model_changed"):
    """The session's model was set, or, if absent, went back to the agent's."""

    model: str | None = None


@shown_in_log("instructions")
class InstructionsChanged(LoggedEvent, frozen=True, kw_only=True, tag="instructions_changed"):
    """The session's own instructions were set, or, if absent, cleared."""

    since_format: ClassVar[int] = 2

    instructions: str | None = None


@shown_in_log("metadata")
class MetadataChanged(LoggedEvent, frozen=True, kw_only=True, tag="metadata_changed"):
    """The session's metadata, whole, as it is from here on."""

    since_format: ClassVar[int] = 2

    metadata: JsonObject


@shown_in_log("agent")
class AgentChanged(LoggedEvent, frozen=True, kw_only=True, tag="agent_changed"):
    """The session belongs to this agent from here on."""

    since_format: ClassVar[int] = 2

    agent: str


class RewrittenCommit(Wire, frozen=True, kw_only=True):
    """A commit that keeps the hash `was` in the chain, though the SHA-256 of its bytes is `now`."""

    number: int
    was: str
    now: str


@shown("seqs", log="actor reason")
class Redacted(LoggedEvent, frozen=True, kw_only=True, tag="redacted"):
    """Something was erased from the events with these `seqs`. Whoever keeps a copy of them should read them again.

    It vouches for the `commits` that were rewritten, which is how `verify` tells them from tampering.
    """

    since_format: ClassVar[int] = 3

    seqs: list[int]
    commits: list[RewrittenCommit]
    actor: str | None = None
    reason: str | None = None


AnySessionEvent = (
    EntryAppended
    | SessionInfoChanged
    | ThinkingLevelChanged
    | SessionCreated
    | SessionClosed
    | SessionForked
    | SessionImported
    | MessageImported
    | SessionDeleted
    | ModelChanged
    | InstructionsChanged
    | MetadataChanged
    | AgentChanged
    | Redacted
)
