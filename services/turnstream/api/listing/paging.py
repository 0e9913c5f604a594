"""Going through the rows in pages, in such a way that any replica can give the next page.

The time of creation never changes, so that order needs only the last place. The time of the last update does change,
and a session that moved up past the cursor would be skipped. So each session keeps the place that it had when the
listing began, which its log can tell. A commit may be on its way at that moment, and clocks differ. So the places are
those of a few seconds earlier, and the sessions that have changed since then come first, and are named in the cursor.
"""

import asyncio
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncGenerator
from contextlib import suppress
from hashlib import blake2s
from typing import Annotated

import msgspec
from cachetools import LRUCache
from msgspec import Meta, Struct
from msgspec.structs import replace

from turnstream.api.listing.projection import Projection
from turnstream.api.listing.rows import Position, Row, Rows
from turnstream.bus.streams import PIPELINE
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import split
from turnstream.store import Store
from turnstream.store.format.commits import parse
from turnstream.store.format.versions import Unreadable, reading
from turnstream.store.log.errors import Deleted, NotFound

SETTLED_AFTER_MS = 5_000
MAX_NAMED = 750
"""Keeps a cursor short enough for a URL. Further sessions that have just changed take their earlier places."""
MAX_LOGS_READ = 500
"""By one request, to find earlier places. The rest is left to the next."""
MAX_MOVED = 20_000
_DIGEST_BYTES = 6
MAX_CURSOR_CHARS = 256 + MAX_NAMED * _DIGEST_BYTES * 4 // 3
_ROWS_AT_ONCE = 256
_TOP = (2**62, "")
_Time = Annotated[int, Meta(ge=-(2**62), le=2**62)]


class Place(Struct, frozen=True, array_like=True):
    """A cursor. In the order of updates, `as_of_ms` is the time whose order holds, and `named` have been passed."""

    at: tuple[_Time, str] = _TOP
    as_of_ms: _Time | None = None
    named: bytes = b""

    def __str__(self) -> str:
        return urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")


class NotYet(Exception):
    """The page ends here, and the next request goes on."""


class Pager:
    def __init__(self, store: Store, projection: Projection) -> None:
        self._store, self._projection = store, projection
        self._earlier: LRUCache[tuple[str, int], int] = LRUCache(MAX_MOVED)

    def start(self, query: ListSessions) -> Place:
        by_update = query.order == "updated"
        if not query.cursor:
            return Place(as_of_ms=self._store.clock() - SETTLED_AFTER_MS if by_update else None)
        with suppress(ValueError, msgspec.DecodeError):
            place = msgspec.msgpack.decode(urlsafe_b64decode(query.cursor + "=="), type=Place)
            if by_update == (place.as_of_ms is not None):
                return place
        raise CommandError("invalid_request", "The `cursor` is not one that `list` gave for these filters.")

    async def after(self, place: Place, query: ListSessions) -> AsyncGenerator[list[tuple[Place, str]], None]:
        """Batches of the sessions that may match, each with the cursor that follows it."""
        if not (rows := await self._projection.current()):
            raise NotYet
        while batch := await self._next(rows, place, query):
            yield batch
            place = batch[-1][0]
            if place.at != _TOP and len(batch) < _ROWS_AT_ONCE:
                return

    async def _next(self, rows: Rows, place: Place, query: ListSessions) -> list[tuple[Place, str]]:
        if (as_of_ms := place.as_of_ms) is None:
            older = rows.before(place.at, "created_at", query, _ROWS_AT_ONCE)
            return [(Place((row.created_at, row.id)), row.id) for row in older]

        # Both are taken before anything is awaited, so that no row moves from one to the other.
        moved = rows.updated_after(as_of_ms, query, MAX_MOVED + MAX_NAMED + 1)
        named = set(split(place.named, _DIGEST_BYTES))
        still = rows.before(min(place.at, (as_of_ms + 1, "")), "updated_at", query, _ROWS_AT_ONCE + len(named))
        moved, still = ([row for row in some if _digest(row) not in named] for some in (moved, still))
        if place.at == _TOP and (first := moved[: max(0, MAX_NAMED - len(named))]):
            return [(place := replace(place, named=place.named + _digest(row)), row.id) for row in first]
        places = await self._earlier_places([row for row in moved if (row.created_at, row.id) < place.at], as_of_ms)
        places = [at for at in places if at < place.at] + [(row.updated_at, row.id) for row in still]
        return [(replace(place, at=at), at[1]) for at in sorted(places, reverse=True)[:_ROWS_AT_ONCE]]

    async def _earlier_places(self, moved: list[Row], as_of_ms: int) -> list[Position]:
        """A session that was made later has the place of its creation."""
        if len(moved) > MAX_MOVED:
            raise CommandError(
                "conflict", f"Over {MAX_MOVED:,} sessions have changed since the first page. List from the start again."
            )
        times = {
            row.id: row.created_at if row.created_at > as_of_ms else self._earlier.get((row.id, as_of_ms))
            for row in moved
        }
        unknown = [row for row in moved if times[row.id] is None]
        for start in range(0, len(unknown), PIPELINE):
            if start >= MAX_LOGS_READ:
                raise NotYet
            some = unknown[start : start + PIPELINE]
            found = await asyncio.gather(*(self._updated_at(row, as_of_ms) for row in some))
            for row, time_ms in zip(some, found, strict=True):
                times[row.id] = self._earlier[row.id, as_of_ms] = time_ms
        return [(time_ms or 0, session_id) for session_id, time_ms in times.items()]

    async def _updated_at(self, row: Row, as_of_ms: int) -> int:
        """The time of the session's last event up to then. Its newest commits are the likeliest, so they come first."""
        chain = self._store.logs.handle(row.id).chain
        with suppress(NotFound, Deleted, Unreadable), reading(row.id, "a commit"):
            length = await chain.length()
            low, high, stride = 1, length + 1, 1
            while high - low > 1:
                middle = max(high - stride, (low + high) // 2)
                is_later = parse((await chain.read([middle]))[0].data).time > as_of_ms
                low, high, stride = (low, middle, 2 * stride) if is_later else (middle, high, 2 * stride)
            # That commit may hold only notes, which are no update.
            number = await chain.find((await chain.read([low]))[0].seq, length)
            return parse((await chain.read([number]))[0].data).time
        return row.created_at


def _digest(row: Row) -> bytes:
    return blake2s(row.id.encode(), digest_size=_DIGEST_BYTES).digest()
