"""The `list` command. It reads the sessions of one page, and finds them through the index or the streams' headers."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from turnstream.engine import search, views
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.replies import SessionInfo, SessionPage
from turnstream.protocol.wire import encode
from turnstream.store import Store
from turnstream.store.format.due_header import DUE_HEADER
from turnstream.store.format.versions import Unreadable
from turnstream.store.jetstream.streams import PIPELINE, NoStream
from turnstream.store.log.chain import Deleted, NotFound
from turnstream.store.tables.catalog import key_within

MAX_READ = 2_000
"""How many sessions one request looks at. A filter that few match then gives a short page, with a cursor."""

_Candidates = AsyncGenerator[list[tuple[str, str, str | None]], None]
"""Batches of a cursor, a session id, and the agent that the session must have."""


async def list_sessions(store: Store, query: ListSessions) -> SessionPage:
    limit, room_bytes, read = min(query.limit, MAX_PAGE), store.bus.max_bytes - 256, 0
    found: list[SessionInfo] = []
    cursor = query.cursor
    async with aclosing(_candidates(store, query)) as batches:
        async for batch in batches:
            while batch:
                wanted = min(PIPELINE, max(limit - len(found), 1 + read // 4))
                some, batch = batch[:wanted], batch[wanted:]
                infos = await asyncio.gather(*(_info(store, session_id, agent) for _, session_id, agent in some))
                for (position, _, agent), info in zip(some, infos, strict=True):
                    if info and agent in (None, info.agent) and _matches(info, query):
                        room_bytes -= len(encode(info)) + 1
                        if len(found) >= limit or (found and room_bytes < 0):
                            return SessionPage(sessions=found, cursor=cursor)
                        found.append(info)
                    cursor, read = position, read + 1
                if read >= MAX_READ:
                    return SessionPage(sessions=found, cursor=cursor)
    return SessionPage(sessions=found)


async def _candidates(store: Store, query: ListSessions) -> _Candidates:
    if query.key:
        if entry := await store.catalog.keys.get(key_within(query.tenant, query.key)):
            yield [(entry.value, entry.value, None)]
    elif query.order == "updated":
        infos = [
            await _info(store, one.session_id, None)
            async for batch in store.index.newest_first(None, query.agent, query.parent)
            for one in batch
        ]
        places = {(f"{info.updated_at:015}.{info.session_id}", info.session_id, None) for info in infos if info}
        yield [place for place in sorted(places, reverse=True) if place[0] < (query.cursor or "a")]
    elif query.status not in (None, "idle"):
        yield [(one, one, None) for one in sorted(await not_idle(store)) if one > (query.cursor or "")]
    elif query.cursor and not (query.cursor.isascii() and query.cursor.isdigit() and len(query.cursor) < 20):
        raise CommandError("invalid_request", "The `cursor` is not one that `list` gave for these filters.")
    else:
        before = int(query.cursor) if query.cursor else None
        async for batch in store.index.newest_first(before, query.agent, query.parent):
            yield [(str(position), session_id, agent) for position, agent, session_id in batch]


async def not_idle(store: Store) -> set[str]:
    """Every session that has something due, live or archived."""

    async def has_due(stream: str) -> bool:
        with suppress(NoStream):
            last = await store.streams.last(stream, store.names.log(store.names.generation_of(stream).token))
            return bool(last and last.header(DUE_HEADER))
        return False

    streams, found = [stat.name for stat in await store.streams.stats(store.names.log("*"))], set()
    for start in range(0, len(streams), PIPELINE):
        batch = streams[start : start + PIPELINE]
        verdicts = await asyncio.gather(*map(has_due, batch))
        found |= {store.names.generation_of(one).session_id for one, due in zip(batch, verdicts, strict=True) if due}
    return found | set(await store.catalog.marks.keys()) | set(await store.catalog.waiting.keys())


async def _info(store: Store, session_id: str, agent: str | None) -> SessionInfo | None:
    log = store.logs.handle(session_id)
    try:
        await log.chain.locate()
        archived = log.chain.location.archived
        if archived and (archived.last_outcome or archived.head == 1):
            return archived
        return views.session_info(await log.refresh(), archived=bool(archived))
    except (NotFound, Deleted):
        return None
    except Unreadable as error:
        return views.unreadable_session(session_id, agent or "", error.message)


def _matches(info: SessionInfo, query: ListSessions) -> bool:
    if info.unreadable:  # The index has matched its agent and parent, and nothing else is known of it.
        return query == ListSessions(
            agent=query.agent, parent=query.parent, key=query.key, cursor=query.cursor, limit=query.limit
        )
    return search.matches(info, query)
