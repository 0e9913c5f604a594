"""One read for many callers, with nothing cached: each gets the result of a read that began after it asked."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class _Reads(Generic[T]):
    """Those of one key. `result` is from the read with the number `finished`."""

    result: T

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.begun = self.finished = 0


class SharedReads(Generic[T]):
    def __init__(self) -> None:
        self._reads: WeakValueDictionary[Hashable, _Reads[T]] = WeakValueDictionary()

    async def get(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
        """Those who come while a key is being read share the next read. If that fails, the next of them tries."""
        reads = self._reads.setdefault(key, _Reads())
        too_early = reads.begun
        async with reads.lock:
            if reads.finished <= too_early:
                reads.begun += 1
                reads.result = await read()
                reads.finished = reads.begun
            return reads.result
