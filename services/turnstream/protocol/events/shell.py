"""The events of a shell command."""

from turnstream.protocol.events.base import LiveEvent, LoggedEvent
from turnstream.protocol.messages import (
    BashExecutionMessage,
)


class BashExecutionUpdate(LiveEvent, frozen=True, kw_only=True, tag="bash_execution_update"):
    """Output of a shell command. `id` is the caller's."""

    delta: str
    id: str | None = None


class BashStarted(LoggedEvent, frozen=True, kw_only=True, tag="bash_started"):
    """A shell command was accepted."""

    command: str
    id: str | None = None
    exclude_from_context: bool = False


class BashFinished(LoggedEvent, frozen=True, kw_only=True, tag="bash_finished"):
    """A shell command ended."""

    message: BashExecutionMessage
    id: str | None = None


class MessageAdded(LoggedEvent, frozen=True, kw_only=True, tag="message_added"):
    """A shell command's output joined the conversation: at once, or when the run in progress ended."""

    message: BashExecutionMessage
