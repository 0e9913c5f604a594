"""A file's bytes as a stream of chunks, so that little of a large one is in memory at once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable
from hashlib import sha256
from typing import TypeVar

from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileData

T = TypeVar("T")

READ_BYTES = 2**20
AT_ONCE = 2
"""How many pieces of one file are on their way at once. More would hold up other sessions' messages."""


async def chunks_of(data: FileData) -> AsyncIterator[bytes]:
    if isinstance(data, str | bytes | bytearray | memoryview):
        whole = data.encode(errors="replace") if isinstance(data, str) else data
        for start in range(0, len(whole), READ_BYTES):
            yield bytes(whole[start : start + READ_BYTES])
            await asyncio.sleep(0)
    elif isinstance(data, AsyncIterable):
        async for chunk in data:
            yield chunk
    elif hasattr(data, "read") and isinstance(data.read(0), bytes):
        while chunk := await asyncio.to_thread(data.read, READ_BYTES):
            yield chunk
    else:
        raise CommandError(
            "invalid_request", f'A file cannot hold a {type(data).__name__}. Give bytes, text or open(path, "rb").'
        )


async def in_pieces(chunks: AsyncIterable[bytes], size: int) -> AsyncIterator[bytes]:
    """The same bytes in pieces of this size. The last may be shorter, and none is empty."""
    rest = b""
    async for chunk in chunks:
        rest += chunk
        whole = len(rest) - len(rest) % size
        for start in range(0, whole, size):
            yield rest[start : start + size]
        rest = rest[whole:]
    if rest:
        yield rest


async def joined(chunks: AsyncIterable[bytes]) -> bytes:
    return b"".join([chunk async for chunk in chunks])


async def peeked(chunks: AsyncIterable[bytes], limit: int) -> tuple[bytes | None, AsyncIterator[bytes]]:
    """All the bytes, if there are no more than `limit`, and a stream that still has all of them."""
    source, first, size = aiter(chunks), list[bytes](), 0
    while size <= limit and (chunk := await anext(source, None)) is not None:
        first.append(chunk)
        size += len(chunk)

    async def again() -> AsyncIterator[bytes]:
        for chunk in first:
            yield chunk
        async for chunk in source:
            yield chunk

    return b"".join(first) if size <= limit else None, again()


async def checked(chunks: AsyncIterable[bytes], expected_hash: str, what: str) -> AsyncIterator[bytes]:
    """Raises at the end, unless the bytes have this hash."""
    digest = sha256()
    async for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != expected_hash:
        raise damaged(what)


def damaged(what: str) -> CommandError:
    return CommandError("failed", f"The stored bytes of {what} are missing or damaged. Restore them from a backup.")


async def pipelined(jobs: Iterable[Awaitable[T]] | AsyncIterable[Awaitable[T]]) -> AsyncIterator[T]:
    """The jobs' results in order, with a few of them running at once. `jobs` must make each only when asked for it."""
    running: deque[asyncio.Future[T]] = deque()
    try:
        async for job in jobs if isinstance(jobs, AsyncIterable) else _one_by_one(jobs):
            running.append(asyncio.ensure_future(job))
            if len(running) >= AT_ONCE:
                yield await running.popleft()
        while running:
            yield await running.popleft()
    finally:
        for task in running:
            if not task.cancel() and not task.cancelled():
                task.exception()  # An earlier job's failure is the one that is reported.


async def run_all(jobs: Iterable[Awaitable[object]] | AsyncIterable[Awaitable[object]]) -> None:
    async for _ in pipelined(jobs):
        pass


async def _one_by_one(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item
