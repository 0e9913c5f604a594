"""The `list` command. It reads the sessions of one page, and checks each against the filters.

The filters of the first release find them through the index or the streams' headers, and the others through `search`.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from msgspec.structs import replace

from turnstream.api.listing.paging import MAX_CURSOR_CHARS, NotYet, Pager, Place, bad_cursor
from turnstream.bus.streams import PIPELINE, NoStream
from turnstream.engine.views import search
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.replies import SessionInfo, SessionPage
from turnstream.protocol.wire import encode, split
from turnstream.store import Store
from turnstream.store.format.due_header import DUE_HEADER
from turnstream.store.format.versions import Unreadable
from turnstream.store.lifecycle.listed import from_log, unreadable_info, with_outcome
from turnstream.store.log.errors import Deleted, NotFound
from turnstream.store.tables.catalog import key_within

MAX_READ = 2_000
"""How many sessions one request looks at. A filter that few match then gives a short page, with a cursor."""

_Candidates = AsyncGenerator[list[tuple[object, str, str | None]], None]
"""Batches of a cursor, a session id, and the agent that the session must have."""

_SEARCHED = ("tenant", "metadata", "last_outcome", "waiting", "spawned_by", "updated_after", "search", "order")


async def list_sessions(store: Store, pager: Pager, query: ListSessions) -> SessionPage:
    limit, read = min(query.limit, MAX_PAGE), 0
    found: list[SessionInfo] = []
    cursor: object = query.cursor
    room_bytes = store.bus.max_bytes - 256 - (MAX_CURSOR_CHARS if query.order == "updated" else 0)
    if query.key or all(getattr(query, name) is None for name in _SEARCHED):
        candidates = _indexed(store, query)
    else:
        candidates = _searched(pager, cursor := pager.start(query), query)
    with suppress(NotYet):
        async with aclosing(candidates) as batches:
            async for batch in batches:
                while batch:
                    wanted = min(PIPELINE, max(limit - len(found), 1 + read // 4))
                    some, batch = batch[:wanted], batch[wanted:]
                    infos = await asyncio.gather(*(_if_matching(store, one, agent, query) for _, one, agent in some))
                    for (position, _, _), info in zip(some, infos, strict=True):
                        if info:
                            room_bytes -= len(encode(info)) + 1
                            if len(found) >= limit or (found and room_bytes < 0):
                                return SessionPage(sessions=found, cursor=str(cursor))
                            found.append(info)
                        cursor, read = position, read + 1
                    if read >= MAX_READ:
                        return SessionPage(sessions=found, cursor=str(cursor))
        return SessionPage(sessions=found)
    return SessionPage(sessions=found, cursor=str(cursor))


async def _searched(pager: Pager, start: Place, query: ListSessions) -> _Candidates:
    async for batch in pager.after(start, query):
        yield [(place, session_id, None) for place, session_id in batch]


async def _indexed(store: Store, query: ListSessions) -> _Candidates:
    if query.key:
        if entry := await store.catalog.keys.get(key_within(query.tenant, query.key)):
            yield [(entry.value, entry.value, None)]
    elif query.status not in (None, "idle"):
        yield [(one, one, None) for one in sorted(await not_idle(store)) if one > (query.cursor or "")]
    elif query.cursor and not (query.cursor.isascii() and query.cursor.isdigit() and len(query.cursor) < 20):
        raise bad_cursor()
    else:
        before = int(query.cursor) if query.cursor else None
        async for batch in store.index.newest_first(before, query.agent, query.parent):
            yield [(position, session_id, agent) for position, agent, session_id in batch]


async def not_idle(store: Store) -> set[str]:
    """Every session that has something due, live or archived."""

    async def has_due(stream: str) -> bool:
        with suppress(NoStream):
            last = await store.streams.last(stream, store.names.log(store.names.generation_of(stream).token))
            return bool(last and last.header(DUE_HEADER))
        return False

    streams, found = [stat.name for stat in await store.streams.stats(store.names.log("*"))], set()
    for batch in split(streams, PIPELINE):
        verdicts = await asyncio.gather(*map(has_due, batch))
        found |= {store.names.generation_of(one).session_id for one, due in zip(batch, verdicts, strict=True) if due}
    return found | set(await store.catalog.marks.keys()) | set(await store.catalog.waiting.keys())


async def _if_matching(store: Store, session_id: str, agent: str | None, query: ListSessions) -> SessionInfo | None:
    log = store.logs.handle(session_id)
    try:
        await log.chain.locate()
        location = log.chain.location
        if not location.archived:
            await log.refresh()
        info = location.archived or from_log(log)
        if location.archived and not location.knows_outcome and search.matches(info, replace(query, last_outcome=None)):
            info = await with_outcome(store, log, info)
    except (NotFound, Deleted):
        return None
    except Unreadable as error:
        info = await unreadable_info(log, agent or "", error)
        # Whatever proposed it has matched its key, agent and parent. Nothing else is known of it but its tenant.
        rest = replace(query, key=None, agent=None, parent=None, tenant=None, order=None, cursor=None)
        is_tenants = query.key or query.tenant in (None, info.tenant)
        return info if is_tenants and rest == ListSessions(limit=query.limit) else None
    return info if agent in (None, info.agent) and search.matches(info, query) else None
