"""What is kept in memory of each session: about 400 bytes, in which every exact value is a short digest."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from zlib import crc32

from msgspec import Struct

from turnstream.engine.validation import unix_ms
from turnstream.engine.views import search
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.replies import SessionInfo


class Row(Struct, frozen=True, gc=False):
    id: str
    created_at: int
    updated_at: int
    terms: str
    """The `term` of each fact, end to end. A chance match costs only a needless read of the session."""
    text: str


Key = Callable[[Row], tuple[int, str]]
BY_CREATION: Key = attrgetter("created_at", "id")
BY_UPDATE: Key = attrgetter("updated_at", "id")


def term(name: str, value: object) -> str:
    return crc32(repr((name, value)).encode()).to_bytes(4).decode("latin-1")


UNKNOWN_OUTCOME = term("last_outcome", "unknown")
MAY_EXPIRE = term("may_expire", True)
_EXACT = ("agent", "tenant", "parent", "spawned_by", "status", "closed", "archived", "last_outcome", "waiting")
_MAX_TERMS = 32
"""Generators nest only so deep. The other conditions are left to the check of each session."""


def row_of(info: SessionInfo, *, has_outcome: bool = True) -> Row:
    terms = [
        _common_terms(info.agent, info.status, info.closed, info.archived, tuple(search.waits_of(info))),
        term("last_outcome", info.last_outcome) if has_outcome else UNKNOWN_OUTCOME,
        MAY_EXPIRE if info.status == "idle" and not (info.next_timer_at or info.waiting_for) else "",
        term("tenant", info.tenant) if info.tenant else "",
        term("parent", info.parent.session_id) if info.parent else "",
        term("spawned_by", info.spawned_by.session_id) if info.spawned_by else "",
        *_metadata_terms(info.metadata or {}),
    ]
    return Row(info.session_id, info.created_at, info.updated_at, "".join(terms), "\n".join(search.texts_of(info)))


def matching(rows: Iterable[Row], query: ListSessions) -> Iterator[Row]:
    """Every row that may match. Each condition is a generator of its own, which is quicker than a call for each row."""
    exact = {name: value for name in _EXACT if (value := getattr(query, name)) is not None}
    outcome = term("last_outcome", exact.pop("last_outcome")) if query.last_outcome else ""
    for wanted in [*_metadata_terms(query.metadata or {}), *(term(*fact) for fact in exact.items())][:_MAX_TERMS]:
        rows = _having(rows, wanted)
    if outcome:
        rows = (row for row in rows if outcome in row.terms or UNKNOWN_OUTCOME in row.terms)
    if text := (query.search or "").casefold():
        rows = (row for row in rows if text in row.text)
    if query.updated_after is not None:
        after_ms = unix_ms(query.updated_after, "updatedAfter")
        rows = (row for row in rows if row.updated_at > after_ms)
    return iter(rows)


def _having(rows: Iterable[Row], wanted: str) -> Iterator[Row]:
    return (row for row in rows if wanted in row.terms)


def _metadata_terms(metadata: dict[str, object]) -> list[str]:
    return [term(f".{name}", search.comparable(value)) for name, value in metadata.items()]


@lru_cache(1_024)
def _common_terms(agent: str, status: str, closed: bool, archived: bool, waits: tuple[str, ...]) -> str:
    facts = [("agent", agent), ("status", status), ("closed", closed), ("archived", archived)]
    return "".join(term(*fact) for fact in [*facts, *(("waiting", kind) for kind in (bool(waits), *waits))])


class Rows:
    """The rows by id, and in both orders. An order is sorted when it is first asked for, and then kept so."""

    def __init__(self) -> None:
        self._by_id: dict[str, Row] = {}
        self._sorted: dict[Key, list[Row]] = {}

    def get(self, session_id: str) -> Row | None:
        return self._by_id.get(session_id)

    def put(self, row: Row) -> None:
        self.remove(row.id)
        self._by_id[row.id] = row
        for key, rows in self._sorted.items():
            insort(rows, row, key=key)

    def remove(self, session_id: str) -> None:
        if row := self._by_id.pop(session_id, None):
            for key, rows in self._sorted.items():
                del rows[bisect_left(rows, key(row), key=key)]

    def split(self, key: Key, at: tuple[int, str]) -> tuple[list[Row], list[Row]]:
        """Copies of the rows before this place, and of the rest, each oldest first."""
        if key not in self._sorted:
            self._sorted[key] = sorted(self._by_id.values(), key=key)
        rows = self._sorted[key]
        middle = bisect_left(rows, at, key=key)
        return rows[:middle], rows[middle:]
