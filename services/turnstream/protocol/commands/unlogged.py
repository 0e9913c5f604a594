"""The commands that write nothing to a session's log."""

from turnstream.protocol.commands.base import Allow, Command, Label, PageSize, Seq, Token, command
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.replies import (
    BlobChunk,
    CommandList,
    CommandOutput,
    CommitPage,
    EventPage,
    MessagePage,
    RecordedRequest,
    Republished,
    SessionState,
    Uploaded,
)


@command("get_state", SessionState, read_only=True, tokens=Allow("seq", by_default=True))
class GetState(Command, frozen=True, kw_only=True):
    """The session's state at its head, or at `seq`."""

    seq: Seq | None = None


@command("get_messages", MessagePage, read_only=True, tokens=Allow("seq after limit", by_default=True))
class GetMessages(Command, frozen=True, kw_only=True):
    """A page of the conversation as it was at `seq`, from the first message past `after`."""

    seq: Seq | None = None
    after: Seq = 0
    limit: PageSize = MAX_PAGE


@command("get_events", EventPage, read_only=True, tokens=Allow("after limit", by_default=True))
class GetEvents(Command, frozen=True, kw_only=True):
    """A page of the logged events past `after`. With `types`, it may be short or empty, and has a `next`."""

    after: Seq = 0
    limit: PageSize = MAX_PAGE
    types: list[str] | None = None


@command("get_commits", CommitPage, read_only=True, tokens=Allow("after limit", past_any_view=True))
class GetCommits(Command, frozen=True, kw_only=True):
    """A page of the commits past number `after`, exactly as stored."""

    after: Seq = 0
    limit: PageSize = MAX_PAGE


@command("get_request", RecordedRequest)
class GetRequest(Command, frozen=True, kw_only=True):
    """The exact text that the model was sent for the answer whose `message_end` has this `seq`."""

    seq: Seq


@command("republish", Republished)
class Republish(Command, frozen=True, kw_only=True):
    """Put a page of the events past `after` on the feed again."""

    after: Seq = 0


@command("get_commands", CommandList, read_only=True, tokens=Allow(by_default=True))
class GetCommands(Command, frozen=True, kw_only=True):
    """The slash commands of the session's agent."""


@command("execute_command", CommandOutput, tokens=Allow("name args"))
class ExecuteCommand(Command, frozen=True, kw_only=True):
    """Run a slash command, with no model call and no log entry."""

    name: Label
    args: str = ""


@command("get_blob", BlobChunk, read_only=True, tokens=Allow("ref offset", past_any_view=True))
class GetBlob(Command, frozen=True, kw_only=True):
    """A chunk of what a `ref` stands for."""

    ref: Token
    offset: Seq = 0


@command("put_blob", Uploaded)
class PutBlob(Command, frozen=True, kw_only=True):
    """Upload a chunk of a large request; later chunks give the first reply's `ref`. Then send `{"ref": …}`."""

    data: bytes
    ref: Token | None = None
    offset: Seq = 0


NEW_SESSION = "_new"
"""Stands for a session's id in `put_blob`, to upload a large `create`."""
