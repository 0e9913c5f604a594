"""The sign that a restore has begun and not ended. It is an empty stream, since a restore replaces all the others."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnstream.store.lifecycle.parts import StoreParts

WARNING = (
    "A restore of this namespace has not finished, so it may lack sessions and tenants' limits. "
    "If none is running, run `turnstream restore --replace FILE` again."
)


@asynccontextmanager
async def until_done(store: StoreParts) -> AsyncIterator[None]:
    """The sign stays if the block fails, or the process dies in it."""
    await store.streams.ensure(store.names.restoring_stream, store.names.restoring)
    yield
    await store.streams.drop(store.names.restoring_stream)


async def exists(store: StoreParts) -> bool:
    return await store.streams.description(store.names.restoring_stream) is not None
