"""Putting events on the feed, in order."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing

from turnstream.bus.core import NoAnswer
from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import Conflict, Stored, Streams
from turnstream.protocol.events import EventStub
from turnstream.protocol.subjects import HASH_HEADER
from turnstream.protocol.wire import encode
from turnstream.store.format.commits import Announcement
from turnstream.store.names import Names, nonce
from turnstream.store.tables.feed_batches import FeedBatches, Message

EVENT_REF = "event-"
RETENTION_S = 7 * 86_400
BURST_EVENTS = 512
BURST_BYTES = 512 * 1024
MAX_REPEAT_BYTES = 256 * 1024
_PIPELINED_EVENTS = 128
"""Fewer go together outside a batch, since another process's message among them has the rest refused."""
_ANEW_PER_ACK = 16
"""Of events that are published again, only one in so many is acknowledged, which proves those before it too."""

_REPEATS = frozenset({"message_start", "turn_end", "agent_end"})
"""Events that only repeat what a `message_end` holds. Large ones go on the feed as stubs, to save its disk."""


def sendable(session_id: str, event: Announcement, max_bytes: int) -> bytes:
    """The event, or its stub. The stub refers to the log itself, so nothing is stored for it."""
    if len(event.data) <= max_bytes:
        return event.data
    ref = f"{EVENT_REF}{event.seq}"
    return encode(
        EventStub(type=event.type, session_id=session_id, seq=event.seq, time=event.time, ref=ref, size=len(event.data))
    )


class Feed:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._stands_alone = False
        self._batches: FeedBatches | None = None

    async def open(self) -> None:
        streams, name = self._streams, self._names.feed_stream
        # Servers before 2.12 ignore this. An existing stream is not changed, as it could then not go back to them.
        await streams.ensure(
            name, self._names.feed(), max_age=RETENTION_S * 10**9, duplicate_window=10 * 10**9, allow_atomic=True
        )
        config = await streams.config(name)
        self._stands_alone = config["num_replicas"] == 1
        pipelined = self._stands_alone and not streams.bus.clustered
        # The server stages a batch in a file that it never overwrites. A cluster leaves such copies in any case.
        if config.get("allow_atomic") and not (pipelined and streams.overwrites_erased):
            self._batches = FeedBatches(streams, pipelined=pipelined)

    async def publish(self, session_id: str, events: Sequence[tuple[str, Announcement]], *, anew: bool = False) -> None:
        """Publish events, each with its commit's hash. With `anew`, even those that the server has just seen.

        A burst is pipelined, and each message in it expects the one before as the stream's last. So if one is lost or
        refused, so is the rest, and no reader ever sees a gap. A replicated stream takes a failed expectation for a
        fatal write error (seen on 2.15.1), so in a cluster each message waits for the acknowledgement of the last.
        Where the stream takes batches, which are stored whole or not at all, those are tried first.
        """
        deadline, salt = RetryDeadline(), nonce() if anew else ""
        while self._batches and events and (stored := await self._publish_batch(session_id, events, salt)):
            events = events[stored:]
        while events:
            sent, stored = self._send_burst(session_id, events, salt, _ANEW_PER_ACK if anew else 1), 0
            for number, answer in zip(sent, await asyncio.gather(*sent.values(), return_exceptions=True), strict=True):
                try:
                    if isinstance(answer, BaseException):
                        raise answer
                    self._streams.acknowledged(answer)
                    stored = number
                except (Conflict, NoAnswer) as cause:
                    if not stored:
                        await deadline.pause(cause)
                    # Some servers go on refusing an id that they once refused. And a message that was stored with no
                    # acknowledgement would be dropped as a duplicate, so that the next could not follow it.
                    if number > stored + 1 or (isinstance(answer, bytes) and isinstance(cause, NoAnswer)):
                        salt = nonce()
                    break
            events = events[stored:]

    async def _publish_batch(self, session_id: str, events: Sequence[tuple[str, Announcement]], salt: str) -> int:
        """Returns how many are known to be stored."""
        burst = list(self._burst(session_id, events, salt))
        return len(burst) if self._batches and await self._batches.store(burst) else 0

    def _send_burst(
        self, session_id: str, events: Sequence[tuple[str, Announcement]], salt: str, per_ack: int
    ) -> dict[int, "asyncio.Future[bytes]"]:
        """The acknowledgements, by their messages' numbers."""
        sent: dict[int, asyncio.Future[bytes]] = {}
        pipelined, previous = self._stands_alone and not self._streams.bus.clustered, ""
        burst = list(self._burst(session_id, events[: _PIPELINED_EVENTS if pipelined else 1], salt))
        for number, (subject, data, headers) in enumerate(burst, 1):
            if previous:
                headers["Nats-Expected-Last-Msg-Id"] = previous
            if number in (1, len(burst)) or not number % per_ack:
                sent[number] = self._streams.send(subject, data, headers)
            else:
                self._streams.bus.send_unanswered(subject, data, headers)
            previous = headers["Nats-Msg-Id"]
        return sent

    def _burst(self, session_id: str, events: Sequence[tuple[str, Announcement]], salt: str) -> Iterator[Message]:
        """The subject, body and headers of as many of the first events as are sent together."""
        size, max_bytes = 0, self._streams.bus.max_stored_bytes
        for index, (commit_hash, event) in enumerate(events[:BURST_EVENTS]):
            data = sendable(
                session_id, event, min(max_bytes, MAX_REPEAT_BYTES) if event.type in _REPEATS else max_bytes
            )
            if index and (size := size + len(data)) > BURST_BYTES:
                break
            # With the time, or the server would take an event that reuses a seq after a restore for a duplicate.
            message_id = f"{session_id}:{event.seq}:{event.time}" + (f":{salt}" if salt else "")
            headers = {"Nats-Msg-Id": message_id, HASH_HEADER: commit_hash} | self._cloud_event(session_id, event)
            yield self._names.feed(session_id, event.type), data, headers

    def _cloud_event(self, session_id: str, event: Announcement) -> dict[str, str]:
        """The headers of CloudEvents' binary mode."""
        return {
            "ce-specversion": "1.0",
            "ce-id": f"{event.seq}:{event.time}",  # A restore can use a seq again, but not with the same time.
            "ce-source": f"/{self._names.namespace}/sessions/{session_id}",
            "ce-type": f"turnstream.{event.type}",
            "ce-datacontenttype": "application/json",
        }

    async def messages(self, session_id: str) -> AsyncIterator[Stored]:
        stream, pattern, after = self._names.feed_stream, self._names.feed(session_id), 0
        async with aclosing(self._streams.skim(stream, after, filter_subject=pattern)) as batches:
            async for batch in batches:
                for message in batch:
                    yield message
                after = batch[-1].seq
        async for message in self._streams.scan(stream, pattern, after + 1):
            yield message

    async def erase(self, session_id: str) -> None:
        """Erase the session's events, but for its `session_deleted`."""
        stream = self._names.feed_stream
        async for message in self._streams.scan_heads(stream, self._names.feed(session_id)):
            if not message.subject.endswith(".session_deleted"):
                await self._streams.remove(stream, message.seq, erase=True)
