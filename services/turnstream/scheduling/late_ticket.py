"""The ticket of work that has started without one."""

import asyncio

from turnstream.store.tables.line import Line, StoredTicket


class LateTicket:
    """Writes the ticket, as already taken, once the work has lasted `after_s`. One that is stored is left as it is."""

    def __init__(self, line: Line, entry: StoredTicket, after_s: float) -> None:
        self._line, self._entry = line, entry
        self._timer = None if entry.revision else asyncio.get_running_loop().call_later(after_s, self._write)
        self._writing: asyncio.Task[StoredTicket | None] | None = None

    async def as_stored(self) -> StoredTicket:
        """To be called when the work ends. The revision is 0 if the work has no ticket of its own."""
        if self._timer:
            self._timer.cancel()
        stored = await self._writing if self._writing else None
        return stored if stored and stored.ticket == self._entry.ticket else self._entry

    def _write(self) -> None:
        self._writing = asyncio.create_task(self._line.change(self._entry, self._entry.ticket))
        self._writing.add_done_callback(lambda done: done.cancelled() or done.exception())  # `as_stored` raises it.
