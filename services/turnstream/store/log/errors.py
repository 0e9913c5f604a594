"""Why a session's log cannot be had."""

from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionDeleted
from turnstream.store.format.versions import Damaged, Unreadable


class NotFound(CommandError):
    def __init__(self, session_id: str) -> None:
        super().__init__("not_found", f"There is no session {session_id!r}. List the sessions to see those that exist.")


class Deleted(CommandError):
    def __init__(self, tombstone: SessionDeleted) -> None:
        super().__init__("not_found", f"The session {tombstone.session_id!r} was deleted.")
        self.tombstone = tombstone


class Missing(Damaged):
    """A stream, segment or blob is not where the catalog says."""


class BrokenLink(Damaged):
    def __init__(self, session_id: str, number: int) -> None:
        super().__init__(session_id, f"the chain of hashes breaks at commit {number}")


class NotYetFound(Unreadable):
    """A cluster's node that has just started may deny having a stream that the cluster has."""

    def __init__(self, session_id: str, what: str) -> None:
        super().__init__(
            "unavailable", f"The session {session_id} cannot be read just now: {what}. Send the request again."
        )


class Rewritten(CommandError):
    """What has been read of the log so far may be of its last edition, and must not be joined with the rest."""

    def __init__(self, session_id: str) -> None:
        super().__init__("unavailable", f"The session {session_id} has just been redacted. Send the request again.")


class Restored(CommandError):
    def __init__(self, session_id: str) -> None:
        super().__init__(
            "unavailable", f"A restore has taken the session {session_id} back. Send the same request again."
        )
