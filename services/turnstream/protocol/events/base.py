"""What all events share, and what stands for one that is unknown or too large."""

from typing import Literal

from turnstream.protocol.wire import Wire

Outcome = Literal["completed", "aborted", "failed", "cleared"]
FailureCode = Literal["model_error", "context_overflow", "turn_limit", "budget_exceeded", "blocked", "workers_lost"]


class Event(Wire, frozen=True, kw_only=True, tag_field="type"):
    """What all events share. The defaults stand only until an event is stamped for its log."""

    session_id: str = ""
    time: int = 0
    run_id: str | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class LoggedEvent(Event, frozen=True, kw_only=True):
    seq: int = 0

    @property
    def idempotency_key(self) -> str:
        """The same for each copy of this event. After a restore a seq can come again, but not with the same time."""
        return f"{self.session_id}:{self.seq}:{self.time}"


class LiveEvent(Event, frozen=True, kw_only=True):
    after: int


class UnknownEvent(LoggedEvent, frozen=True, kw_only=True):
    """A logged event that is newer than this client. `type` and `raw` are as they came."""


class UnknownLiveEvent(LiveEvent, frozen=True, kw_only=True):
    """A live event that is newer than this client. `type` and `raw` are as they came."""


class EventStub(Wire, frozen=True, kw_only=True):
    """Stands for a logged event above the server's `max_payload`. `get_blob` fetches the event."""

    type: str
    session_id: str
    seq: int
    time: int
    ref: str
    size: int
