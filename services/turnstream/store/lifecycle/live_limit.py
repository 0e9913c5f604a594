"""Keeps the number of live streams within `max_live_sessions`, by archiving the longest idle first."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import TooManyStreams
from turnstream.pools import NOBODY, Exhausted, Holder, Pool, current_holder, share_reached
from turnstream.protocol.errors import CommandError

logger = logging.getLogger(__name__)

WAKES_AT_ONCE = 32
ARCHIVES_AT_ONCE = 64
BURST_FACTOR = 3
ATTEMPTS = 4
WAIT_FOR_ROOM_S = 1.0
"""How long a session waits for another to be archived. That one may be huge or stuck, so it then goes ahead."""
WAIT_FOR_STREAM_S = 4.0
SHARED_STREAMS = 20_000
"""How many sessions at work the tenants and tokens have shares of, if the NATS account sets no lower limit."""


class LiveStreamLimit:
    """The sessions that have a stream, as far as this process knows. Each sweep corrects the list.

    The limit gives way when no session can be archived: a busy service is better than one that refuses. It also gives
    way to a burst of wakes, up to `ceiling`, since callers wait for those and nobody waits for an archive.
    """

    def __init__(self, limit: int, archive: Callable[[str], Awaitable[bool]]) -> None:
        self.limit, self.ceiling = limit, BURST_FACTOR * limit
        self._max_streams: int | None = None
        self._next_in_line = asyncio.Lock()
        self.wakes = Pool("wakes", WAKES_AT_ONCE)
        """Held while a session is woken, so that a burst of wakes waits its turn and leaves time for other sessions."""
        self._archive = archive
        # A live session is in one of these three. Only idle ones are archived, the longest idle first.
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._busy: set[str] = set()
        self._leaving: dict[str, asyncio.Task[bool]] = {}
        self._changes: OrderedDict[str, bool] = OrderedDict()  # Whether each is live, if that changed during a count.
        self._recent: list[str] = []
        self._holders: dict[str, Holder] = {}  # For whom this process gave each session its stream.

    def __len__(self) -> int:
        return len(self._idle) + len(self._busy)

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._idle or session_id in self._busy

    def never_exceed(self, max_streams: int) -> None:
        """Keep within what the NATS account allows. A newcomer then waits until another session has made room."""
        self._max_streams = max_streams
        self.ceiling = min(self.ceiling, max_streams)
        self.limit = min(self.limit, max(1, max_streams * 3 // 4))

    def touched(self, session_id: str, *, busy: bool) -> None:
        """This process has committed to the session."""
        if session_id in self._idle:
            self._idle.move_to_end(session_id)
        self.seen(session_id, busy=busy)

    def seen(self, session_id: str, *, busy: bool) -> None:
        """A busy session cannot be archived, so no time is spent on trying until it is seen to be idle."""
        if busy and session_id in self._idle:
            del self._idle[session_id]
            self._busy.add(session_id)
        elif not busy and session_id in self._busy:
            self._busy.remove(session_id)
            self._idle[session_id] = None

    def left(self, session_id: str) -> None:
        self._idle.pop(session_id, None)
        self._busy.discard(session_id)
        self._holders.pop(session_id, None)
        self._note_change(session_id, live=False)

    def begin_count(self) -> None:
        """Call this before listing the streams. It notes the newest sessions, whose streams the listing may miss."""
        self._recent, self._changes = [one for one, live in self._changes.items() if live], OrderedDict()

    def counted(self, session_ids: list[str]) -> None:
        """Take a listing of the streams, longest idle first, and what this process has done since `begin_count`."""
        known = session_ids + [one for one in self._recent if one in self]
        live = [one for one in known if one not in self._changes and one not in self._leaving]
        live += [one for one, is_live in self._changes.items() if is_live and one in self]
        self._busy.intersection_update(live)
        self._idle = OrderedDict.fromkeys(one for one in live if one not in self._busy)
        self._holders = {one: holder for one, holder in self._holders.items() if one in self}

    async def admit(self, session_id: str) -> None:
        """Count a session that is about to get a stream, and make room for it."""
        if self._max_streams and session_id not in self:
            await self._wait_for_a_stream(self._max_streams)
        if (holder := current_holder()) != NOBODY and session_id not in self:
            self._check_share(holder)
            self._holders[session_id] = holder
        self._idle.pop(session_id, None)
        self._busy.add(session_id)
        self._note_change(session_id, live=True)
        for _ in range(ATTEMPTS):
            if self._excess() <= 0 or not (leaving := self._archive_oldest()):
                break
            await asyncio.wait([leaving], timeout=WAIT_FOR_ROOM_S)
            if not leaving.done() or leaving.result():
                break

    async def shrink(self) -> None:
        """Archive what is over the limit, for as long as a newcomer would wait."""
        loop = asyncio.get_running_loop()
        until = loop.time() + WAIT_FOR_ROOM_S
        while (left_s := until - loop.time()) > 0:
            excess = min(self._excess(), WAKES_AT_ONCE)
            if not (leaving := [task for _ in range(excess) if (task := self._archive_oldest())]):
                return
            await asyncio.wait(leaving, timeout=left_s)

    async def close(self) -> None:
        """Cancel the archives that are under way. The sweep finishes them."""
        if leaving := [task for task in self._leaving.values() if task.cancel()]:
            await asyncio.wait(leaving)

    def _check_share(self, holder: Holder) -> None:
        """Only busy sessions count, since an idle one gives up its stream when another needs it."""
        free = min(self._max_streams or SHARED_STREAMS, SHARED_STREAMS) - len(self._busy)
        if not share_reached(free, of_tenant=len(self._busy), of_token=len(self._busy)):
            return
        busy = [other for session_id, other in self._holders.items() if session_id in self._busy]
        of_tenant = sum(other.tenant == holder.tenant != "" for other in busy)
        of_token = sum(other.token == holder.token != "" for other in busy)
        if limit := share_reached(free, of_tenant=of_tenant, of_token=of_token):
            raise Exhausted("sessions at work", limit)

    async def _wait_for_a_stream(self, max_streams: int) -> None:
        deadline = RetryDeadline(WAIT_FOR_STREAM_S)
        async with self._next_in_line:
            while len(self) + len(self._leaving) >= max_streams:
                if deadline.passed:
                    raise TooManyStreams
                if self._archive_oldest() or self._leaving:
                    await asyncio.wait(self._leaving.values(), timeout=WAIT_FOR_ROOM_S, return_when="FIRST_COMPLETED")
                else:
                    await asyncio.sleep(0.05)

    def _excess(self) -> int:
        return len(self) - (self.ceiling if self.wakes.is_crowded else self.limit)

    def _archive_oldest(self) -> "asyncio.Task[bool] | None":
        if not self._idle or len(self._leaving) >= ARCHIVES_AT_ONCE:
            return None
        oldest, _ = self._idle.popitem(last=False)
        if oldest not in self._leaving:
            self._leaving[oldest] = asyncio.create_task(self._try_to_archive(oldest))
        return self._leaving[oldest]

    async def _try_to_archive(self, session_id: str) -> bool:
        gone = False
        try:
            gone = await self._archive(session_id)
        except Exception as error:
            expected = isinstance(error, CommandError)
            if not (gone := isinstance(error, CommandError) and error.code == "not_found"):
                logger.warning("Archiving failed: %s", error, exc_info=not expected, extra={"session_id": session_id})
        finally:
            del self._leaving[session_id]
        if not gone and session_id not in self:
            self._busy.add(session_id)
        return gone

    def _note_change(self, session_id: str, *, live: bool) -> None:
        self._changes[session_id] = live
        if len(self._changes) > 2 * self.limit + 1_000:  # A process that does not sweep never counts.
            self._changes.popitem(last=False)
