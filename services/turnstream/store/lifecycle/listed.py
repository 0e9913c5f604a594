"""What `list` shows of a session whose entry in the catalog does not tell it all."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from turnstream.bus.streams import StoreFull
from turnstream.engine.state import State
from turnstream.engine.views import state_views
from turnstream.protocol.events import SessionPoint
from turnstream.protocol.replies import SessionInfo
from turnstream.store.format.versions import Unreadable, reading
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.catalog import LastOutcome


def for_catalog(store: StoreParts, state: State) -> SessionInfo | None:
    """What the catalog keeps of an archived session, so that `list` need not read its log.

    The server cannot overwrite an entry that has been replaced. So where erased text must be overwritten, none is kept.
    """
    return None if store.streams.overwrites_erased else state_views.session_info(state, archived=True)


def from_log(log: SessionLog) -> SessionInfo:
    return state_views.session_info(log.state, archived=log.state.archived and not log.chain.location.token)


async def with_outcome(store: StoreParts, log: SessionLog, archived: SessionInfo) -> SessionInfo:
    """The first release archives a session without its last outcome. It is read from the log once, and then kept."""
    with suppress(Unreadable):
        entry = await store.catalog.outcomes.get(log.session_id)
        if entry and entry.value.updated_at == archived.updated_at:
            return replace(archived, last_outcome=entry.value.outcome)
        state = await log.refresh()
        await record_outcome(store, state)
        return replace(archived, last_outcome=state.last_outcome)
    return archived


async def record_outcome(store: StoreParts, state: State) -> None:
    with suppress(StoreFull):
        await store.catalog.outcomes.keep(
            state.session_id, LastOutcome(updated_at=state.updated_at, outcome=state.last_outcome)
        )


async def unreadable_info(store: StoreParts, log: SessionLog, error: Unreadable) -> SessionInfo:
    """The result names the tenant if the first commit is whole, so that erasing a tenant reaches it."""
    entries = await store.index.entries_of(log.session_id)
    agent, parent_id = next(((one.agent, one.parent) for one in reversed(entries) if one.agent), ("", None))
    info = state_views.unreadable_session(log.session_id, agent, error.message)
    tenant = log.state.tenant
    if not log.length:
        with suppress(Unreadable), reading(log.session_id, "commit 1"):
            [first] = await log.chain.read([1])
            tenant = msgspec.convert(msgspec.json.decode(first.data)["records"][0].get("tenant"), str | None)
    return replace(info, tenant=tenant, parent=SessionPoint(session_id=parent_id, seq=0) if parent_id else None)
