"""Sharing one session's events among its watchers.

A *watcher* is one open event stream. Each watched session has one *channel*, which follows the session, encodes each
event once as a *frame*, and puts that in every watcher's *mailbox*.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from turnstream.client import Client
from turnstream.client.following.deltas import DeltaId, PartialSource
from turnstream.client.following.follower import LogWentBack, follow
from turnstream.client.requests import is_stub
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


@dataclass(frozen=True)
class Frame:
    """One server-sent event. `seq` is a logged event's own, and otherwise that of the last logged one before it."""

    data: bytes
    seq: int
    logged: bool
    starts_message: bool
    delta: DeltaId | None
    shown: dict[View, bytes] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, event: JsonObject, last_seq: int = 0) -> "Frame":
        seq, kind = event.get("seq"), event["type"]
        data = b"data: %b\n\n" % encode(event) if seq is None else b"id: %d\ndata: %b\n\n" % (seq, encode(event))
        delta = DeltaId(event["after"], event["index"]) if kind == "message_update" else None
        return cls(data, seq or last_seq, seq is not None, kind == "message_start", delta)

    @cached_property
    def event(self) -> JsonObject:
        return msgspec.json.decode(self.data.partition(b"data: ")[2], type=JsonObject)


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
    def __init__(self, client: Client, page_slots: Pool, session_id: str, head: int) -> None:
        self._client, self._page_slots, self.session_id, self.seq = client, page_slots, session_id, head
        self.mailboxes: set[Mailbox] = set()
        self.partials = PartialSource(lambda: client.request("get_state", {}, session_id))
        self.log_went_back = False
        self.task = asyncio.create_task(self._follow())

    async def read_page(self, after: int, through: int) -> list[Frame]:
        """The first of these logged events, and as many more as fit a page. A large one ends the page."""
        frames, query = [], {"after": after, "limit": through - after}
        async with self._page_slots.turn():
            for event in (await self._client.request("get_events", query, self.session_id))["events"]:
                if is_stub(event):
                    whole = self._client.read_events(self.session_id, event["seq"] - 1, event["seq"])
                    frames += [Frame.of(event) async for event in whole]
                    break
                frames.append(Frame.of(event))
        if not frames:
            raise CommandError("unavailable", f"The log of {self.session_id} has no event past {after}. Try again.")
        return frames

    async def _follow(self) -> None:
        burst_bytes = 0
        try:
            # An outage ends the streams, so that browsers reconnect, perhaps to a replica that still has NATS.
            async with aclosing(follow(self._client._requester, self.session_id, self.seq, waits=False)) as events:
                async for event in events:
                    frame = Frame.of(event, self.seq)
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
        if frame.starts_message:
            self.partials.begin_message()
        for mailbox in self.mailboxes:
            if mailbox.size_bytes > MAX_BEHIND_BYTES:
                _log.info("Dropped a slow watcher of %s. It can resume by Last-Event-ID.", self.session_id)
                mailbox.drop()
            elif not mailbox.closed:
                mailbox.put(frame)


class Channels:
    def __init__(self, client: Client) -> None:
        self._client = client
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
            channel = self._by_session[session_id] = Channel(self._client, self._page_slots, session_id, head)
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
