"""Sharing one session's events among its watchers.

A *watcher* is one open event stream, or one answer that a front end is being sent. Each watched session has one
*channel*, which follows the session and puts each event, as one shared *frame*, in every watcher's *mailbox*.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from turnstream.client import Client
from turnstream.client.following.deltas import Partials
from turnstream.client.following.follower import LogWentBack, follow
from turnstream.client.requests import Requester
from turnstream.pools import Pool
from turnstream.protocol.errors import CommandError
from turnstream.protocol.views import View
from turnstream.protocol.wire import JsonObject, encode

MAX_WATCHERS = 10_000
MAX_WATCHERS_PER_SESSION = 1_000
MAX_BEHIND_BYTES = 4_000_000

_BURST_BYTES = 32_768
_PAGES_AT_ONCE = 16

_log = logging.getLogger(__name__)


class Frame:
    """An event that watchers share, and so must not change. `shown` keeps what each view has made of it.

    `seq` is a logged event's own, and otherwise that of the last logged one before it.
    """

    def __init__(self, event: JsonObject, last_seq: int = 0) -> None:
        self.event, self.data, self.seq = event, server_sent(event), event.get("seq", last_seq)
        self.shown: dict[View, bytes] = {}


def server_sent(event: JsonObject) -> bytes:
    return (b"id: %d\n" % event["seq"] if "seq" in event else b"") + b"data: %b\n\n" % encode(event)


class Mailbox:
    """The frames that one watcher has yet to be sent: all that follow the logged event `start_seq`."""

    def __init__(self, channel: "Channel") -> None:
        self.channel, self.start_seq = channel, channel.seq
        self.closed = False
        self.size_bytes = 0
        self._frames: deque[Frame] = deque()
        self._changed = asyncio.Event()

    def put(self, frame: Frame) -> None:
        self._frames.append(frame)
        self.size_bytes += len(frame.data)
        self._changed.set()

    def take(self) -> Frame | None:
        if not self._frames:
            return None
        self.size_bytes -= len(self._frames[0].data)
        return self._frames.popleft()

    def close(self) -> None:
        """Nothing more will come. What is queued can still be taken."""
        self.closed = True
        self._changed.set()

    def drop(self) -> None:
        self._frames.clear()
        self.size_bytes = 0
        self.close()

    async def wait(self) -> None:
        """Wait until there is a frame, or the mailbox is closed."""
        while not (self._frames or self.closed):
            self._changed.clear()
            await self._changed.wait()


class Channel:
    def __init__(self, requester: Requester, page_slots: Pool, session_id: str, head: int) -> None:
        self._requester, self._page_slots, self.session_id, self.seq = requester, page_slots, session_id, head
        self.mailboxes: set[Mailbox] = set()
        self.partials = Partials(requester, session_id)
        self.log_went_back = False
        self.task = asyncio.create_task(self._follow())

    async def read_page(self, after: int, through: int) -> list[Frame]:
        """The first of these logged events, and as many more as fit a page. A large one ends the page."""
        async with self._page_slots.turn():
            query = {"after": after, "limit": through - after}
            page = await self._requester.request("get_events", query, self.session_id)
            frames = [Frame(event) for event in await self._requester.whole_page(page["events"], self.session_id)]
        if not frames:
            raise CommandError("unavailable", f"The log of {self.session_id} has no event past {after}. Try again.")
        return frames

    async def _follow(self) -> None:
        burst_bytes = 0
        try:
            # An outage ends the streams, so that browsers reconnect, perhaps to a replica that still has NATS.
            async with aclosing(follow(self._requester, self.session_id, self.seq, waits=False)) as events:
                async for event in events:
                    frame = Frame(event, self.seq)
                    self._deliver(frame)
                    # Let the watchers write, or a long burst would fill their mailboxes and get them dropped as slow.
                    if (burst_bytes := burst_bytes + len(frame.data)) > _BURST_BYTES:
                        burst_bytes = 0
                        await asyncio.sleep(0)
        except CommandError as error:
            self.log_went_back = isinstance(error, LogWentBack)
            _log.warning("Ended the event streams of %s: %s", self.session_id, error)
        except Exception:
            _log.exception("Ended the event streams of %s.", self.session_id)
        finally:
            for mailbox in self.mailboxes:
                mailbox.close()

    def _deliver(self, frame: Frame) -> None:
        self.seq = frame.seq
        for mailbox in self.mailboxes:
            if mailbox.size_bytes > MAX_BEHIND_BYTES:
                _log.info("Dropped a slow watcher of %s. It can resume by Last-Event-ID.", self.session_id)
                mailbox.drop()
            elif not mailbox.closed:
                mailbox.put(frame)


class Channels:
    def __init__(self, client: Client) -> None:
        self._requester = client._requester
        self._by_session: dict[str, Channel] = {}
        self._watchers = Pool("watchers", MAX_WATCHERS)
        # When a crowd reconnects, all its pages at once would overrun the connection to NATS.
        self._page_slots = Pool("pages", _PAGES_AT_ONCE)

    @contextmanager
    def join(self, session_id: str, head: int) -> Iterator[Mailbox]:
        """The first watcher of a session starts its channel, at `head`, and the last one ends it."""
        place = self._watchers.take()
        channel = self._by_session.get(session_id)
        if channel is None or channel.task.done():
            channel = self._by_session[session_id] = Channel(self._requester, self._page_slots, session_id, head)
        if len(channel.mailboxes) >= MAX_WATCHERS_PER_SESSION:
            place.release()
            raise CommandError(
                "unavailable", f"The session has its {MAX_WATCHERS_PER_SESSION:,} watchers here. Try again later."
            )
        channel.mailboxes.add(mailbox := Mailbox(channel))
        try:
            yield mailbox
        finally:
            place.release()
            channel.mailboxes.remove(mailbox)
            if not channel.mailboxes:
                channel.task.cancel()
                if self._by_session.get(session_id) is channel:
                    del self._by_session[session_id]
