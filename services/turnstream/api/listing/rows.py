"""What is kept of each session, in an SQLite table in memory, and the queries that find sessions in it."""

import sqlite3
from hashlib import blake2s
from typing import Any, Literal, NamedTuple

from turnstream.engine.validation import unix_ms
from turnstream.engine.views import search
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.replies import SessionInfo

_SCHEMA = """
CREATE TABLE sessions (
    id TEXT UNIQUE, created_at, updated_at, agent, tenant, parent, spawned_by, status, closed, archived, memories,
    last_outcome, waits, may_expire, text, metadata, PRIMARY KEY (created_at, id)
) WITHOUT ROWID;
CREATE INDEX by_update ON sessions (updated_at);
CREATE INDEX by_tenant ON sessions (tenant) WHERE tenant IS NOT NULL;
CREATE INDEX by_parent ON sessions (parent) WHERE parent IS NOT NULL;
CREATE INDEX by_spawner ON sessions (spawned_by) WHERE spawned_by IS NOT NULL;
CREATE INDEX waiting ON sessions (created_at) WHERE waits != '';
"""
_EXACT = ("agent", "tenant", "parent", "spawned_by", "status", "closed", "archived", "memories")
_MAX_METADATA_KEYS = 32
"""SQLite nests conditions only so deep. Further keys are left to the check of each session."""

Position = tuple[int, str]
"""A session's place in an order: a time, and its id."""
_Condition = tuple[Any, ...]
"""Some SQL, followed by the values of its parameters."""


class Row(NamedTuple):
    id: str
    created_at: int
    updated_at: int


class Rows:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.executescript(f"PRAGMA temp_store = MEMORY; {_SCHEMA}")

    def close(self) -> None:
        self._db.close()

    def clear(self) -> None:
        self._db.execute("DELETE FROM sessions")

    def __contains__(self, session_id: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM sessions WHERE id = ?", [session_id]).fetchone())

    def put(self, info: SessionInfo, *, has_outcome: bool = True) -> None:
        values = (
            *(info.session_id, info.created_at, info.updated_at, info.agent, info.tenant),
            info.parent and info.parent.session_id,
            info.spawned_by and info.spawned_by.session_id,
            *(info.status, info.closed, info.archived, info.memory),
            info.last_outcome if has_outcome else "unknown",
            " ".join(search.waits_of(info)),
            search.may_expire(info),
            "\n".join(search.texts_of(info)),
            b"".join(_digests(info.metadata)),
        )
        self._db.execute(f"REPLACE INTO sessions VALUES ({','.join('?' * len(values))})", values)

    def set_outcome(self, session_id: str, updated_at: int, outcome: str | None) -> None:
        change = "UPDATE sessions SET last_outcome = ? WHERE id = ? AND updated_at = ?"
        self._db.execute(change, [outcome, session_id, updated_at])

    def remove(self, session_id: str) -> None:
        self._db.execute("DELETE FROM sessions WHERE id = ?", [session_id])

    def before(
        self, at: Position, order: Literal["created_at", "updated_at"], query: ListSessions, limit: int
    ) -> list[Row]:
        """The rows that may match, from just before this position backwards."""
        return self._select([*_conditions(query), (f"({order}, id) < (?, ?)", *at)], order, limit)

    def updated_after(self, time_ms: int, query: ListSessions, limit: int) -> list[Row]:
        """The rows that may match, the latest first."""
        return self._select([*_conditions(query), ("updated_at > ?", time_ms)], "updated_at", limit)

    def expired(self, before_ms: int) -> list[str]:
        """The sessions that retention may erase, the longest idle first."""
        return [row.id for row in self._select([("may_expire AND updated_at < ?", before_ms)], "updated_at")][::-1]

    def maybe_busy(self) -> list[str]:
        """Every session that may have something in progress. A shell command leaves a live session's status idle."""
        return [row.id for row in self._select([("(status != 'idle' OR NOT archived)",)], "created_at")]

    def _select(self, conditions: list[_Condition], order: str, limit: int = -1) -> list[Row]:
        where = " AND ".join(condition[0] for condition in conditions)
        found = self._db.execute(
            f"SELECT id, created_at, updated_at FROM sessions WHERE {where} ORDER BY {order} DESC, id DESC LIMIT ?",
            [*(value for _, *values in conditions for value in values), limit],
        )
        return list(map(Row._make, found))


def _conditions(query: ListSessions) -> list[_Condition]:
    found: list[_Condition] = [(f"{name} = ?", value) for name in _EXACT if (value := getattr(query, name)) is not None]
    found += [("instr(metadata, ?)", digest) for digest in _digests(query.metadata)[:_MAX_METADATA_KEYS]]
    if query.last_outcome:
        found.append(("last_outcome IN (?, 'unknown')", query.last_outcome))
    if isinstance(query.waiting, bool):
        found.append(("waits != ''" if query.waiting else "waits = ''",))
    elif query.waiting:
        found.append(("waits != '' AND instr(waits, ?)", query.waiting))
    if query.search:
        found.append(("instr(text, ?)", query.search.casefold()))
    if query.updated_after is not None:
        found.append(("updated_at > ?", unix_ms(query.updated_after, "updatedAfter")))
    return found


def _digests(metadata: dict[str, Any] | None) -> list[bytes]:
    """Values can be large, so only a digest of each is kept. A chance match costs a needless read of the session."""
    pairs = ((name, search.comparable(value)) for name, value in (metadata or {}).items())
    return [blake2s(repr(pair).encode(), digest_size=4).digest() for pair in pairs]
