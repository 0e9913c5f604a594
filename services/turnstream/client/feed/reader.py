"""Reading the feed: the logged events of every session, at least once."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Generic, Self, cast

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js.api import DEFAULT_PREFIX
from typing_extensions import TypeVar

from turnstream.bus.pulls import Delivery, Puller
from turnstream.chores import start_chore
from turnstream.client.feed.consumer import NANOSECONDS, FeedConsumer, Types
from turnstream.client.requests import Requester, is_stub
from turnstream.protocol.commands import GetState
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import EVENT_TYPES, AnyLoggedEvent, LoggedEvent, typed_event
from turnstream.protocol.replies import SessionState
from turnstream.protocol.subjects import HASH_HEADER, NAME
from turnstream.protocol.wire import JsonObject

LEASE_S = 15
_BATCH = 32
_FETCH_S = 2

EventT = TypeVar("EventT", bound=AnyLoggedEvent, default=AnyLoggedEvent, covariant=True)

_log = logging.getLogger(__name__)


class Feed(Generic[EventT]):
    """An async iterator of events. Each is acknowledged when the next is asked for, so a crash repeats it.

    Inside `async with`, leaving without an exception acknowledges the last one too.
    """

    def __init__(
        self,
        requester: Requester,
        durable: str | None,
        types: Iterable[str | type[LoggedEvent]] | None,
        *,
        since: datetime | int | None = None,
        follow: bool = True,
        jetstream_api: str = DEFAULT_PREFIX,
    ) -> None:
        if durable is not None and not NAME.fullmatch(durable):
            raise CommandError(
                "invalid_request", f"{durable!r} cannot name a consumer. Use up to 64 letters, digits, _ and -."
            )
        self.hash: str | None = None
        """The hash of the commit that holds the current event."""
        self._requester = requester.for_reader("The feed reader", service_exists=True)
        self._jetstream_api, self._follow = jetstream_api, follow
        self._types = _type_names(types)
        self._consumer = FeedConsumer(
            requester, jetstream_api, durable=durable, types=self._types, since=_start_time(since), lease_s=LEASE_S
        )
        self._consumer_config: JsonObject = {}
        self._unacknowledged: deque[Msg] = deque()
        self._handling = False
        self._reader: AsyncGenerator[EventT, None] | None = None
        self._in_block = False

    def __aiter__(self) -> AsyncGenerator[EventT, None]:
        if not self._in_block:
            return self._read()  # We keep no reference, so asyncio closes it when the caller leaves its loop.
        self._reader = self._reader or self._read()
        return self._reader

    async def __aenter__(self) -> Self:
        self._in_block = True
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._handling and error_type is None:
            await self._acknowledge()
        if self._reader:
            await self._reader.aclose()
        self._reader, self._in_block = None, False

    async def _read(self) -> AsyncGenerator[EventT, None]:
        nc, consumer = self._requester.nc, self._consumer
        self._consumer_config = await consumer.ensure(starting=True)
        puller = Puller(nc, self._jetstream_api, consumer.stream, consumer.name, self._unacknowledged.append)
        await puller.open()
        renewals = start_chore(self._renew_leases)
        try:
            # Without `follow`, only what was there at the start is read, so that a busy feed ends too.
            left = sys.maxsize if self._follow else consumer.backlog
            while left > 0 and (self._follow or consumer.backlog):
                await self._fetch(puller, left)
                while self._unacknowledged:
                    if event := await self._event(self._unacknowledged[0]):
                        self.hash, self._handling = (self._unacknowledged[0].headers or {}).get(HASH_HEADER), True
                        yield cast(EventT, event)
                    await self._acknowledge()
                    left -= 1
        finally:
            renewals.cancel()
            unhandled, self._unacknowledged, self._handling = self._unacknowledged, deque(), False
            await puller.close()
            with suppress(nats.errors.Error):  # If this fails, the events come again when their leases run out.
                while len(unhandled) > 1:
                    await unhandled.popleft().nak()
                if unhandled and nc.is_connected:  # Wait for the last, or the next reader may get a later event first.
                    await nc.request(unhandled[0].reply, b"-NAK", _FETCH_S)

    async def _fetch(self, puller: Puller, at_most: int) -> None:
        self._requester.check_open()
        if not self._requester.nc.is_connected:
            self._consumer_config = await self._consumer.ensure(starting=False)
        earlier_error = self._requester.nc.last_error
        config = self._consumer_config
        # NATS refuses a pull that is past one of the consumer's limits.
        limits = [limit for name in ("max_batch", "max_ack_pending") if (limit := config.get(name, 0)) > 0]
        timeout_s = min(_FETCH_S, config.get("max_expires", 0) / NANOSECONDS or _FETCH_S)
        await puller.pull(min([_BATCH, at_most, *limits]), wait_s=timeout_s)
        if not self._unacknowledged:
            self._requester.check_permitted(f"{self._jetstream_api}.CONSUMER", earlier_error)
            self._consumer_config = await self._consumer.ensure(starting=False)  # It may have been deleted.

    async def _event(self, message: Msg) -> AnyLoggedEvent | None:
        """None for a message that is passed over."""
        _, session_id, event_type = message.subject.rsplit(".", 2)
        if self._types and event_type not in self._types:
            return None
        try:
            fields = msgspec.json.decode(message.data, type=JsonObject)
            whole = await self._fetch_whole(fields, session_id) if is_stub(fields) else fields
            return cast(AnyLoggedEvent, typed_event(whole)) if whole else None
        except (msgspec.DecodeError, KeyError) as error:
            # Raising would stop the reader at this message after every restart.
            _log.warning(
                "Passed over message %d of the feed: it is no event (%r).", Delivery.of(message).stream_seq, error
            )
            return None

    async def _fetch_whole(self, stub: JsonObject, session_id: str) -> JsonObject | None:
        """None if the log no longer has the event, because the session was deleted or restored."""
        try:
            event = await self._requester.whole_event(stub, session_id)
        except CommandError as error:
            if error.code == "not_found" and await self._ends_before(session_id, stub["seq"]):
                return None
            raise
        return event if event["time"] == stub["time"] else None

    async def _ends_before(self, session_id: str, seq: int) -> bool:
        try:
            return (await self._requester.send(GetState(), SessionState, session_id)).seq < seq
        except CommandError as error:
            return error.code == "not_found"

    async def _acknowledge(self) -> None:
        self._handling = False
        message = self._unacknowledged.popleft()
        self._consumer.passed(message)
        with suppress(nats.errors.Error):  # A lost ack only repeats the event.
            await message.ack()

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(self._consumer_config["ack_wait"] / NANOSECONDS / 3)
            if not self._requester.nc.is_connected:  # Renewals would pile up in nats-py's buffer.
                continue
            with suppress(nats.errors.Error):
                for message in list(self._unacknowledged):
                    await message.in_progress()


def _start_time(since: datetime | int | None) -> datetime | None:
    if since is None or isinstance(since, datetime):
        return since
    if isinstance(since, int):
        with suppress(OverflowError, OSError, ValueError):
            return datetime.fromtimestamp(since / 1000, UTC)
    raise CommandError("invalid_request", f"since={since!r:.80} is not a time. Give a datetime, or an int of Unix ms.")


def _type_names(types: Iterable[str | type[LoggedEvent]] | None) -> Types:
    if types is None:
        return None
    logged = frozenset(name for name, kind in EVENT_TYPES.items() if issubclass(kind, LoggedEvent))
    kinds = [types] if isinstance(types, str) else types
    names = frozenset(kind if isinstance(kind, str) else str(kind.__struct_config__.tag) for kind in kinds)
    if not names or names - logged:
        raise CommandError(
            "invalid_request",
            f"The feed has no events of type {sorted(names - logged)}. Name logged types, such as input_finished.",
        )
    return names
