"""Reading a long run of a stream's messages. A consumer does that some five times as fast as requests do."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnstream.bus.streams import PIPELINE, Stored, Streams


async def read_between(streams: Streams, stream: str, after: int, last: int) -> AsyncGenerator[list[Stored], None]:
    """In batches, and in order. Later messages may be included."""
    if last - after > 4 * PIPELINE:
        async with aclosing(streams.skim(stream, after)) as batches:
            async for batch in batches:
                yield batch
                if (after := batch[-1].seq) >= last:
                    return
    while after < last:
        wanted = range(after + 1, min(after + PIPELINE, last) + 1)
        batch = await streams.at(stream, wanted)
        after = wanted[-1]
        if batch:
            yield batch
        elif after < last:
            after = following.seq - 1 if (following := await streams.next(stream, ">", after + 1)) else last
