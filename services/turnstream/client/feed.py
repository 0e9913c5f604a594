"""Reading the feed: the logged events of every session, at least once."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Self, cast

import msgspec
import nats.errors
import nats.js.errors
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig

from turnstream.client.requests import Requester
from turnstream.protocol.commands import GetState
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import EVENT_TYPES, AnyLoggedEvent, LoggedEvent, typed_event
from turnstream.protocol.subjects import HASH_HEADER, NAME
from turnstream.protocol.wire import JsonObject

LEASE_S = 15
_BATCH = 32
_FETCH_S = 2
_TEMPORARY_S = 300


class Feed:
    """An async iterator of events. Each is acknowledged when the next is asked for, so a crash repeats it.

    Inside `async with`, leaving without an exception acknowledges the last one too.
    """

    def __init__(
        self, requester: Requester, durable: str | None, types: Iterable[str | type[LoggedEvent]] | None
    ) -> None:
        if durable is not None and not NAME.fullmatch(durable):
            raise CommandError(
                "invalid_request", f"{durable!r} cannot name a consumer. Use up to 64 letters, digits, _ and -."
            )
        self.hash: str | None = None
        """The hash of the commit that holds the current event."""
        self._requester = requester
        self._js = requester.nc.jetstream(timeout=_FETCH_S)
        self._stream = requester.subjects.feed_stream
        self._name = durable or f"reader-{uuid.uuid4().hex}"
        self._temporary = durable is None
        self._types = _type_names(types)
        self._held: deque[Msg] = deque()
        self._handling = False
        self._reader: AsyncGenerator[AnyLoggedEvent, None] | None = None
        self._in_block = False

    def __aiter__(self) -> AsyncGenerator[AnyLoggedEvent, None]:
        if not self._in_block:
            return self._read()  # Unreferenced, so that asyncio closes it when its loop is left.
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

    async def _read(self) -> AsyncGenerator[AnyLoggedEvent, None]:
        await self._ensure_consumer()
        pull = await self._js.pull_subscribe_bind(self._name, self._stream, self._requester.nc.new_inbox().encode())
        renewals = asyncio.create_task(self._renew_leases())
        try:
            waiting = 0
            while True:
                self._held.extend(await self._fetch(pull, waiting))
                waiting = self._held[-1].metadata.num_pending if self._held else 0
                while self._held:
                    if event := await self._event(self._held[0]):
                        self.hash, self._handling = (self._held[0].headers or {}).get(HASH_HEADER), True
                        yield event
                    await self._acknowledge()
        finally:
            renewals.cancel()
            unhandled, self._held, self._handling = self._held, deque(), False
            with suppress(nats.errors.Error):  # Then their leases run out instead.
                await pull.unsubscribe()
                for message in unhandled:
                    await message.nak()

    async def _fetch(self, pull: JetStreamContext.PullSubscription, waiting: int) -> list[Msg]:
        self._requester.check_open()
        earlier_error = self._requester.nc.last_error
        try:
            # Asked for more than there is, nats-py holds back what it has until the timeout.
            return await pull.fetch(min(max(waiting, 1), _BATCH), timeout=_FETCH_S)
        except (nats.errors.Error, TimeoutError):
            self._requester.check_permitted("$JS.API.CONSUMER", earlier_error)
            await asyncio.sleep(0.05)
            await self._ensure_consumer()  # A deleted consumer looks like an idle one.
            return []

    async def _ensure_consumer(self) -> None:
        # nats-server 2.9 takes one filter, so several types are picked out here.
        subject = self._requester.subjects.feed(event_type=next(iter(self._types)) if len(self._types) == 1 else "*")
        config = ConsumerConfig(
            durable_name=self._name,
            filter_subject=subject,
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=LEASE_S,
            inactive_threshold=_TEMPORARY_S if self._temporary else None,
        )
        give_up = time.monotonic() + self._requester.retry_for_s
        while True:
            self._requester.check_open()
            earlier_error = self._requester.nc.last_error
            try:
                try:
                    consumer = await self._js.consumer_info(self._stream, self._name)
                except nats.js.errors.NotFoundError:
                    consumer = await self._js.add_consumer(self._stream, config)
                break
            except nats.js.errors.NotFoundError:
                raise CommandError(
                    "unavailable", f"There is no stream {self._stream}. Start `turnstream serve`, which makes it."
                ) from None
            except (nats.errors.Error, TimeoutError) as error:
                self._requester.check_permitted("$JS.API.CONSUMER", earlier_error)
                if time.monotonic() >= give_up:
                    raise CommandError("unavailable", f"Cannot read the feed ({error}). Check JetStream.") from None
                await asyncio.sleep(0.25)
        if consumer.config.filter_subject not in (subject, self._requester.subjects.feed(), None, ""):
            raise CommandError(
                "conflict",
                f"The consumer {self._name!r} reads only {consumer.config.filter_subject}. Use another durable name.",
            )

    async def _event(self, message: Msg) -> AnyLoggedEvent | None:
        _, session_id, event_type = message.subject.rsplit(".", 2)
        if event_type not in self._types:
            return None
        try:
            fields = await self._requester.whole_event(msgspec.json.decode(message.data), session_id)
        except CommandError as error:
            if error.code == "not_found" and await self._is_deleted(session_id):
                return None
            raise
        return cast(AnyLoggedEvent | None, typed_event(fields))

    async def _is_deleted(self, session_id: str) -> bool:
        try:
            await self._requester.send(GetState(), JsonObject, session_id)
        except CommandError as error:
            return error.code == "not_found"
        return False

    async def _acknowledge(self) -> None:
        self._handling = False
        with suppress(nats.errors.Error):  # A lost ack only repeats the event.
            await self._held.popleft().ack()

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(LEASE_S / 3)
            with suppress(nats.errors.Error):
                for message in list(self._held):
                    await message.in_progress()


def _type_names(types: Iterable[str | type[LoggedEvent]] | None) -> frozenset[str]:
    logged = frozenset(name for name, kind in EVENT_TYPES.items() if issubclass(kind, LoggedEvent))
    if types is None:
        return logged
    kinds = [types] if isinstance(types, str) else types
    names = frozenset(kind if isinstance(kind, str) else str(kind.__struct_config__.tag) for kind in kinds)
    if not names or names - logged:
        raise CommandError(
            "invalid_request",
            f"The feed has no events of type {sorted(names - logged)}. Name logged types, such as input_finished.",
        )
    return names
