"""One commit in the making."""

from collections.abc import Callable
from typing import TypeVar, cast
from zlib import crc32

from msgspec.structs import replace

from turnstream.engine.fold import apply, run_of
from turnstream.engine.notes import AnyNote, Archived, Record
from turnstream.engine.state import Run, State
from turnstream.protocol.events import (
    AgentSettled,
    AnyLoggedEvent,
    InputAccepted,
    InputFinished,
    LoggedEvent,
    SessionDeleted,
)
from turnstream.protocol.formats import format_of

E = TypeVar("E", bound=LoggedEvent)


class Step:
    """Collects records, and keeps the state that they lead to. The time and all chance come in from outside."""

    def __init__(self, state: State, now_ms: int, nonce: str) -> None:
        self._before, self.state = state, state.copy()
        self.now_ms = now_ms
        self.nonce = nonce
        self.records: list[Record] = []
        self._minted = 0

    @property
    def run(self) -> Run:
        return run_of(self.state)

    @property
    def chance(self) -> float:
        """A number from 0 to 1."""
        return crc32(self.nonce.encode()) / 2**32

    @property
    def closes_stream(self) -> bool:
        """Whether the step archives or deletes the session, after which no record may follow."""
        return bool(self.records) and isinstance(self.records[-1], Archived | SessionDeleted)

    @property
    def format(self) -> int:
        """The `v` of this step's commit."""
        return 1 if self.state.format == 1 else format_of(self.records)

    def time_after(self, seconds: float | None) -> int | None:
        return None if seconds is None else self.now_ms + round(seconds * 1000)

    def mint(self, prefix: str) -> str:
        self._minted += 1
        return f"{prefix}{self.nonce}{self._minted}"

    def emit(self, event: E) -> E:
        state = self.state
        run = state.run if isinstance(event, InputAccepted | InputFinished | AgentSettled) else state.active_run
        stamped = replace(
            event,
            session_id=event.session_id or state.session_id,
            seq=state.seq + 1,
            time=self.now_ms,
            run_id=event.run_id or (run.id if run else None),
        )
        self._add(cast(AnyLoggedEvent, stamped))
        return stamped

    def note(self, note: AnyNote) -> None:
        self._add(note)

    def rewrite(self, change: Callable[[Record], Record]) -> None:
        """Change the text in each record, and fold them again, so that the state holds only what the log will."""
        records, self.records, self.state = self.records, [], self._before.copy()
        for record in records:
            self._add(change(record))

    def _add(self, record: Record) -> None:
        self.records.append(record)
        apply(self.state, record)
