"""What this version does with a session that it cannot read: it says so, and leaves the session as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from turnstream.protocol.errors import CommandError
from turnstream.protocol.formats import FORMAT


class Unreadable(CommandError):
    """The trouble is with one session, and not with the store. Whatever handles many sessions goes on with the rest."""


class NewerFormat(Unreadable):
    def __init__(self, version: int) -> None:
        super().__init__(
            "unavailable",
            f"This session is stored in format {version}, and this version of turnstream reads format {FORMAT}. "
            "Upgrade turnstream.",
        )


class Damaged(Unreadable):
    def __init__(self, session_id: str, what: str) -> None:
        super().__init__(
            "failed",
            f"The session {session_id} is damaged: {what}. "
            "Fork it, which goes on from its last good point, and then delete it.",
        )
        self.what = what


class _Versioned(msgspec.Struct):
    v: int


def check_version(data: bytes) -> None:
    """Look at `v` before anything else is decoded, since a newer format may have changed any other field."""
    if (version := msgspec.json.decode(data, type=_Versioned).v) > FORMAT:
        raise NewerFormat(version)


@contextmanager
def reading(session_id: str, what: str) -> Iterator[None]:
    """Around code that decodes or folds stored bytes: whatever it trips over is that session's damage."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError, msgspec.DecodeError) as error:
        # The error's text may quote the session's content, which must not reach a log.
        raise Damaged(session_id, f"{what} cannot be read ({type(error).__name__})") from error
