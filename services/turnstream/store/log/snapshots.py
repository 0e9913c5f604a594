"""Folded state, saved so that a cold load is short. One that is absent, torn or of another version is ignored."""

import msgspec

from turnstream.engine.state import State
from turnstream.store.tables.blobs import Blobs

KIND = "snapshot"
VERSION = "1"
"""Change it with `State` or the fold."""


class Snapshot(msgspec.Struct, frozen=True):
    """The state after `length` commits, the last of which has this hash."""

    length: int
    hash: str
    state: State


async def load(blobs: Blobs, session_id: str) -> tuple[Snapshot, int] | None:
    """The snapshot, and its size in bytes."""
    data = await blobs.get(session_id, KIND, VERSION)
    try:
        return (msgspec.json.decode(data, type=Snapshot), len(data)) if data else None
    except msgspec.DecodeError:
        return None


async def save(blobs: Blobs, snapshot: Snapshot) -> int:
    data = msgspec.json.encode(snapshot)
    await blobs.put(snapshot.state.session_id, KIND, VERSION, data)
    return len(data)
