"""For whom a command is carried out, and what it takes of that holder's share of the store."""

from contextlib import suppress

from turnstream.pools import Holder
from turnstream.protocol import commands as cmd
from turnstream.store import Store
from turnstream.store.format.versions import Damaged

RECORDS_BYTES = 4_096
"""Roughly what the log and the feed get for a command, besides its own text."""

# Whoever has used up a share must still be able to stop work, and to make room.
_ALWAYS_TAKEN = frozenset(
    {"abort", "abort_retry", "abort_bash", "clear_queue", "unschedule", "approve", "set_tenant"}
    | {"close", "delete", "delete_file", "redact", "open_memory"}
)


async def holder_of(store: Store, session_id: str, command: cmd.Command, sender: Holder) -> Holder:
    """The sender names the token. The tenant is the session's, wherever that is known without another read."""
    if isinstance(command, cmd.Create | cmd.OpenMemory):
        tenant = command.tenant
    elif not session_id:
        tenant = None
    elif isinstance(
        command, cmd.Prompt | cmd.WriteFile | cmd.PutPiece
    ):  # It may wake the session, and it needs the log anyway.
        tenant = (await store.logs.cached(session_id)).state.tenant
    else:
        log = store.logs.handle(session_id)
        if isinstance(command, cmd.Fork):  # Its copy counts for the tenant.
            with suppress(Damaged):  # Such a session can be forked too.
                log = await store.logs.cached(session_id)
        tenant = log.state.tenant
    return Holder(Holder.of(tenant).tenant or sender.tenant, sender.token)


def take_room(store: Store, session_id: str, name: str, command: cmd.Command, size_bytes: int) -> None:
    if isinstance(command, cmd.PutBlob):
        store.room.take(len(command.data), transfer=True)
    elif isinstance(command, cmd.PutPiece):
        store.room.take(len(command.data))
    elif isinstance(command, cmd.Write) and name not in _ALWAYS_TAKEN:
        # A repeat stores nothing, and must be told what the first copy did.
        is_repeat = session_id and command.request_id in store.logs.handle(session_id).state.requests
        if not is_repeat:
            store.room.take(size_bytes + RECORDS_BYTES)
