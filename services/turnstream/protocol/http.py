"""What HTTP adds to the commands and events."""

from typing import Annotated, Literal

from msgspec import Meta

from turnstream.protocol.commands import Command, Label, Seq, Token
from turnstream.protocol.limits import MAX_NAME_CHARS
from turnstream.protocol.replies import PartialAnswer
from turnstream.protocol.views import a_partial_answer, shown
from turnstream.protocol.wire import Wire

DEFAULT_TOKEN_TTL_S = 3_600
MAX_TOKEN_TTL_S = 30 * 86_400

OWN_MEMORY_COMMANDS = ("list_files", "read_file", "delete_file", "delete")
"""What a user token may send to its user's memory."""

UserName = Annotated[str, Meta(min_length=1, max_length=200)]
ViewName = Literal["chat", "full"]


class Watch(Command, frozen=True, kw_only=True):
    """Follow a session's events past `after`."""

    after: Seq = 0


class GetFile(Command, frozen=True, kw_only=True):
    """Download a file as it is, or as it was at `seq`."""

    seq: Seq | None = None


class PutFile(Command, frozen=True, kw_only=True):
    """Write the body as a file."""

    actor: Label | None = None


class DeleteFileAt(Command, frozen=True, kw_only=True):
    """Delete the file at this path."""

    actor: Label | None = None


class MintToken(Command, frozen=True, kw_only=True):
    """Make an expiring token for one session. `allow` lists its commands, and `actor` is forced on them."""

    ttl_s: Annotated[int, Meta(ge=1, le=MAX_TOKEN_TTL_S)] = DEFAULT_TOKEN_TTL_S
    read_only: bool = False
    allow: list[str] | None = None
    actor: Annotated[Label, Meta(max_length=MAX_NAME_CHARS)] | None = None
    view: ViewName | None = None


class MintUserToken(Command, frozen=True, kw_only=True):
    """Make an expiring token for one user's chats with these agents, on the routes for front ends."""

    user: UserName
    agents: Annotated[list[Token], Meta(min_length=1, max_length=100)]
    tenant: Label | None = None
    allow: list[Literal["approve"]] | None = None
    view: ViewName | None = None
    ttl_s: Annotated[int, Meta(ge=1, le=MAX_TOKEN_TTL_S)] = DEFAULT_TOKEN_TTL_S


class Minted(Wire, frozen=True, kw_only=True):
    """`expiresAt` is in Unix ms."""

    token: str
    expires_at: int


class DescribeToken(Command, frozen=True, kw_only=True):
    """What the caller's own token allows."""


class TokenInfo(Wire, frozen=True, kw_only=True):
    """`commands` are those that it may send, each with the fields that it may set. The rest are its claims."""

    commands: dict[str, list[str]]
    session_id: str | None = None
    actor: str | None = None
    view: str | None = None


@shown(message=a_partial_answer)
class MessagePartial(Wire, frozen=True, kw_only=True, tag_field="type", tag="message_partial"):
    """The answer so far, for a watcher that missed deltas. It replaces the message that began at `after`."""

    session_id: str
    after: int
    message: PartialAnswer


class LogRestored(Wire, frozen=True, kw_only=True, tag_field="type", tag="log_restored"):
    """The session was put back from a backup, and its log no longer holds all that the watcher was sent.

    It ends the stream, and has the id 0, so that the watcher resumes from the first event.
    """

    session_id: str
