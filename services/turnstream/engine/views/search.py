"""Which sessions a `list` asks for, and which retention looks at."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from turnstream.engine.validation import unix_ms
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.replies import SessionInfo


def matches(info: SessionInfo, query: ListSessions) -> bool:
    wanted_and_actual = (
        (query.agent, info.agent),
        (query.key, info.key),
        (query.memories, info.memory),
        (query.tenant, info.tenant),
        (query.parent, info.parent and info.parent.session_id),
        (query.spawned_by, info.spawned_by and info.spawned_by.session_id),
        (query.status, info.status),
        (query.closed, info.closed),
        (query.archived, info.archived),
        (query.last_outcome, info.last_outcome),
    )
    metadata, waits = info.metadata or {}, list(waits_of(info))
    return (
        all(wanted in (None, actual) for wanted, actual in wanted_and_actual)
        and query.waiting in (None, bool(waits), *waits)
        and (query.updated_after is None or info.updated_at > unix_ms(query.updated_after, "updatedAfter"))
        and (not query.search or any(query.search.casefold() in text for text in texts_of(info)))
        and all(name in metadata and _same(metadata[name], value) for name, value in (query.metadata or {}).items())
    )


def matches_unreadable(info: SessionInfo, query: ListSessions) -> bool:
    """Only its agent, parent and tenant are known, so no other filter matches. A `key` has already led to it."""
    known = ListSessions(agent=query.agent, parent=query.parent, tenant=query.tenant)
    query = replace(query, memories=False) if query.key else query
    asks_no_more = replace(query, key=None, order=None, cursor=None, limit=known.limit) == known
    return asks_no_more and bool(query.key or matches(info, known))


def may_expire(info: SessionInfo) -> bool:
    """Whether retention should look at the session once it is old. `lifecycle.check_unused` has the last word."""
    return info.status == "idle" and not (info.next_timer_at or info.waiting_for or info.unreadable or info.memory)


def waits_of(info: SessionInfo) -> Iterator[str]:
    yield from info.waiting_for
    if info.status == "awaiting_approval":
        yield "approval"


def texts_of(info: SessionInfo) -> list[str]:
    return [text.casefold() for text in (info.session_id, info.name, info.key) if text]


def _same(one: Any, other: Any) -> bool:
    return bool(comparable(one) == comparable(other))


def comparable(value: Any) -> Any:
    """A JSON value in a form whose `repr` is the same for equal values. `1` and `1.0` are equal, and `true` is not."""
    if isinstance(value, dict):
        return {name: comparable(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, bool):
        return (value,)
    return int(value) if isinstance(value, float) and value.is_integer() else value
