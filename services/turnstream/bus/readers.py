"""Reading and setting the positions of a stream's durable consumers."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import msgspec
from nats.aio.msg import Msg

from turnstream.bus.core import NoAnswer
from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import Streams
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, encode

_NO_CONSUMER, _NOT_READY = 10014, 10008
_BATCH = 256
_PULL_S = 0.5


class ConsumerPosition(NamedTuple):
    """The consumer has no more use for any message up to `seq`."""

    seq: int
    config: JsonObject


class Readers:
    def __init__(self, streams: Streams, stream: str) -> None:
        self._bus, self._api, self._stream = streams.bus, f"{streams.api_prefix}.CONSUMER", stream

    async def positions(self) -> list[ConsumerPosition]:
        infos: list[JsonObject] = []
        while True:
            page = await self._request(f"LIST.{self._stream}", {"offset": len(infos)})
            infos += page["consumers"] or []
            if not page["consumers"] or len(infos) >= page["total"]:
                return [_position_of(info) for info in infos if info["config"].get("durable_name")]

    async def add_after(self, seq: int, config: JsonObject) -> None:
        """Make a consumer that begins after `seq`, the stream's last message. One that exists is left alone."""
        name = config["durable_name"]
        if await self._request(f"INFO.{self._stream}.{name}"):
            return
        config = {key: value for key, value in config.items() if key not in ("opt_start_time", "num_replicas")}
        # Many programs declare their consumer at each start, which fails if its policy has changed.
        keeps_policy = config["deliver_policy"] == "new" or (
            config["deliver_policy"] == "all" and not {"deliver_subject", "pause_until", "priority_groups"} & {*config}
        )
        if not keeps_policy:
            config |= {"deliver_policy": "by_start_sequence", "opt_start_seq": seq + 1}
        await self._request(f"DURABLE.CREATE.{self._stream}.{name}", {"stream_name": self._stream, "config": config})
        if config["deliver_policy"] == "all":
            await self._acknowledge_all(name, config)

    async def _acknowledge_all(self, name: str, config: JsonObject) -> None:
        inbox, pull_ended, left = self._bus.nc.new_inbox(), asyncio.Event(), 0

        async def acknowledge(message: Msg) -> None:
            nonlocal left
            if message.reply:
                self._bus.publish(message.reply, b"+ACK")
            if not message.reply or not (left := left - 1):
                pull_ended.set()

        subscription = await self._bus.subscribe(inbox, acknowledge)
        try:
            deadline, before = RetryDeadline(), None
            while True:
                info = await self._request(f"INFO.{self._stream}.{name}")
                waiting, unacknowledged = now = info.get("num_pending", 0), info.get("num_ack_pending", 0)
                if not waiting and not unacknowledged:
                    return
                if now == before:
                    await deadline.pause(f"the consumer {name} does not advance")
                else:
                    deadline, before = RetryDeadline(), now
                if left := min(waiting, _BATCH, config.get("max_batch") or _BATCH):
                    pull_ended.clear()
                    pull = encode({"batch": left, "no_wait": True})
                    self._bus.publish(f"{self._api}.MSG.NEXT.{self._stream}.{name}", pull, inbox)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(pull_ended.wait(), _PULL_S)
        finally:
            await self._bus.unsubscribe(subscription)

    async def _request(self, call: str, body: JsonObject | None = None) -> JsonObject:
        """Empty if there is no such consumer."""
        deadline = RetryDeadline()
        while True:
            try:
                answer = await self._bus.request(f"{self._api}.{call}", encode(body) if body else b"")
                reply: JsonObject = msgspec.json.decode(answer)
                if not (error := reply.get("error")):
                    return reply
                if error.get("err_code") == _NO_CONSUMER:
                    return {}
                if error.get("err_code") != _NOT_READY:
                    raise CommandError(
                        "unavailable", f"JetStream refused {call}: {error['description']}. Check the account's limits."
                    )
                raise NoAnswer(error["description"])
            except NoAnswer as cause:
                await deadline.pause(cause)


def _position_of(info: JsonObject) -> ConsumerPosition:
    done = info["ack_floor" if info["num_ack_pending"] else "delivered"]["stream_seq"]
    return ConsumerPosition(max(done, info["config"].get("opt_start_seq", 0) - 1), info["config"])
