"""Finding a memory by its name, and making it when it is first needed."""

from contextlib import suppress

from turnstream.engine.commands import memories
from turnstream.engine.state import State
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import Created
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle import create, delete
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.errors import Deleted, NotFound
from turnstream.store.log.session_log import SessionLog
from turnstream.store.names import new_session_id
from turnstream.store.tables.catalog import key_within

_ATTEMPTS = 3


async def find_memory(store: StoreParts, name: str, tenant: str | None) -> SessionLog | None:
    """The memory's log, caught up with the store. It writes nothing, so a user who is never remembered costs none."""
    if entry := await store.catalog.keys.get(key_within(tenant, name, memory=True)):
        with suppress(NotFound, Deleted):
            return await store.logs.current(entry.value)
    return None


async def open_memory(store: StoreParts, name: str, tenant: str | None) -> Created:
    """Whoever finds the name bound to an id with no session makes it, so a creator's crash holds nobody up."""
    for _ in range(_ATTEMPTS):
        with store.bus.continuity.unbroken():  # A restore would take away the name that was bound to the session.
            session_id = await create.bind_key(store, key_within(tenant, name, memory=True), new_session_id())
            if not await store.catalog.locations.get(session_id):
                log = store.logs.new(session_id)
                step = log.step(State())
                memories.create(step, session_id, name, tenant)
                if await create.begin(store, log, step, []):
                    return Created(session_id=session_id, created=True)
        try:
            with suppress(Damaged):  # Its id is needed to delete it.
                await store.logs.current(session_id)
            return Created(session_id=session_id, created=False)
        except Deleted:  # Whoever deleted it has yet to free its name, or has died.
            await delete.delete(store, store.logs.handle(session_id))
    raise CommandError("unavailable", "The memory is being deleted. Send the request again.")
