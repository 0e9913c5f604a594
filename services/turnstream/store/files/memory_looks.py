"""What a durable tool sees of a memory, which other sessions may change while the tool waits.

Its looks are numbered. Each that finds the memory at a new point is logged with the tool's next calls. Until a replay
has asked again for the calls that the log has, each look is shown that point. Later ones see the memory as it is.
"""

import asyncio
from collections.abc import Awaitable, Callable

from turnstream.engine.file_map import NO_FILES, FileMap
from turnstream.engine.state import MemoryLook, State
from turnstream.store.log.session_log import SessionLog


class MemoryLooks:
    """`looks` are those that the log has. New ones are added to it."""

    def __init__(self, looks: list[MemoryLook], is_catching_up: Callable[[], bool]) -> None:
        self._looks, self._is_catching_up = looks, is_catching_up
        self._count = 0
        self._changed_at: dict[str, int] = {}
        self._past = State()
        self._in_order = asyncio.Lock()

    def note_change(self, memory_id: str, seq: int) -> None:
        """Parallel branches may look in another order than before, but none must miss the tool's own change."""
        self._changed_at[memory_id] = max(seq, self._changed_at.get(memory_id, 0))

    async def take(self, current: Callable[[], Awaitable[SessionLog | None]]) -> FileMap | None:
        """The files that the next look saw before. None if it is to see the present ones."""
        number, self._count, is_repeated = self._count, self._count + 1, self._is_catching_up()
        async with self._in_order:
            log = await current()
            now = MemoryLook(number, log.session_id, log.state.seq) if log else MemoryLook(number, None, 0)
            then = self._logged(number)
            if then and is_repeated:
                return await self._files_at(log, then)
            if not then or (then.memory_id, then.seq) != (now.memory_id, now.seq):
                self._looks.append(now)
            return None

    def _logged(self, number: int) -> MemoryLook | None:
        return next((look for look in reversed(self._looks) if look.number <= number), None)

    async def _files_at(self, log: SessionLog | None, then: MemoryLook) -> FileMap:
        if not log:
            return NO_FILES
        # A memory with another id was erased meanwhile, or had yet to be made. A restore may have shortened this one.
        seq = max(then.seq if then.memory_id == log.session_id else 0, self._changed_at.get(log.session_id, 0))
        if (self._past.session_id, self._past.seq) != (log.session_id, seq):
            self._past = await log.state_at(min(seq, log.state.seq))
        return self._past.files
