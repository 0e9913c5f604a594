"""Folded state, saved so that a cold load is short. One that is missing or cannot be read is ignored."""

import math
from functools import cache
from hashlib import sha256

import msgspec

from turnstream.engine.state import State
from turnstream.protocol.formats import FORMAT
from turnstream.store.tables.blobs import Blobs

KIND = "snapshot"
LARGE_BYTES = 512 * 1024


class Snapshot(msgspec.Struct, frozen=True):
    """The state after `length` commits, the last of which has this hash."""

    length: int
    hash: str
    state: State


@cache
def key() -> str:
    """Changes with any field of the state, so that no version loads a snapshot that another version saved."""
    return sha256(msgspec.json.encode([FORMAT, msgspec.json.schema(Snapshot)])).hexdigest()[:12]


async def load(blobs: Blobs, session_id: str) -> tuple[Snapshot, int] | None:
    """The snapshot, and its size in bytes."""
    data = await blobs.get(session_id, KIND, key())
    try:
        return (msgspec.json.decode(data, type=Snapshot), len(data)) if data else None
    except msgspec.DecodeError:
        return None


async def save(blobs: Blobs, snapshot: Snapshot, instead_of_bytes: float = math.inf) -> int | None:
    """Returns its size. A large one is not saved if a load would read little more without it."""
    data = msgspec.json.encode(snapshot)
    if len(data) > max(LARGE_BYTES, instead_of_bytes * 0.8):
        return None
    await blobs.put(snapshot.state.session_id, KIND, key(), data)
    return len(data)


async def remove_unredacted(blobs: Blobs, state: State) -> None:
    saved = await load(blobs, state.session_id)
    if not saved or saved[0].state.redactions != state.redactions:
        await blobs.remove(state.session_id, KIND, key())
    else:
        await blobs.trim(state.session_id, KIND, key())


async def remove_outdated(blobs: Blobs, session_id: str) -> None:
    for name in await blobs.begun(KIND, session_id):
        if name != key():
            await blobs.remove(session_id, KIND, name)
