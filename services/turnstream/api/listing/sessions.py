"""The `list` command. It reads the sessions of one page, and checks each against the filters."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from msgspec.structs import replace

from turnstream.api.listing.paging import MAX_CURSOR_CHARS, NotYet, Pager, Place
from turnstream.bus.streams import PIPELINE
from turnstream.engine.views import search
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.replies import SessionInfo, SessionPage
from turnstream.protocol.wire import encode
from turnstream.store import Store
from turnstream.store.format.versions import Unreadable
from turnstream.store.lifecycle.listed import from_log, unreadable_info, with_outcome
from turnstream.store.log.errors import Deleted, NotFound
from turnstream.store.tables.catalog import key_within

MAX_READ = 2_000
"""How many sessions one request looks at. A filter that few match then gives a short page, with a cursor."""


async def list_sessions(store: Store, pager: Pager, query: ListSessions) -> SessionPage:
    limit, read = min(query.limit, MAX_PAGE), 0
    found: list[SessionInfo] = []
    cursor = pager.start(query)
    room_bytes = store.bus.max_bytes - 256 - (MAX_CURSOR_CHARS if query.order == "updated" else 0)
    candidates = _with_key(store, query, query.key) if query.key else pager.after(cursor, query)
    with suppress(NotYet):
        async with aclosing(candidates) as batches:
            async for batch in batches:
                while batch:
                    wanted = min(PIPELINE, max(limit - len(found), 1 + read // 4))
                    some, batch = batch[:wanted], batch[wanted:]
                    infos = await asyncio.gather(*(_if_matching(store, one, query) for _, one in some))
                    for (position, _), info in zip(some, infos, strict=True):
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


async def _with_key(store: Store, query: ListSessions, key: str) -> AsyncGenerator[list[tuple[Place, str]], None]:
    """A key names its session. The front ends look one up for each chat, which should not load the projection."""
    if entry := await store.catalog.keys.get(key_within(query.tenant, key, memory=query.memories)):
        yield [(Place(), entry.value)]


async def _if_matching(store: Store, session_id: str, query: ListSessions) -> SessionInfo | None:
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
        info = await unreadable_info(store, log, error)
        # The index tells whose fork it is, but not from which point.
        return replace(info, parent=None) if search.matches_unreadable(info, query) else None
    return info if search.matches(info, query) else None
