"""Reading and setting the positions of a stream's durable consumers."""

from typing import NamedTuple

from nats.aio.msg import Msg

from turnstream.bus.api import NO_CONSUMER, Refused
from turnstream.bus.pulls import Puller
from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import Streams
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject

_BATCH = 256
_PULL_S = 0.5


class ConsumerPosition(NamedTuple):
    """The consumer has no more use for any message up to `seq`."""

    seq: int
    config: JsonObject


class Readers:
    def __init__(self, streams: Streams, stream: str) -> None:
        self._streams, self._stream = streams, stream

    async def positions(self) -> list[ConsumerPosition]:
        return [_position_of(info) for info in await self._infos() if info["config"].get("durable_name")]

    async def would_skip_at_purge(self, prefix: str) -> bool:
        """Whether purging the subjects that begin so could make a consumer miss other messages.

        nats-server 2.10 moves a consumer past all that it purges, if even one of its filters lies within the purge's.
        """
        try:
            infos = await self._infos()
        except CommandError:
            return True
        return any(one.startswith(prefix) for info in infos for one in info["config"].get("filter_subjects") or ())

    async def _infos(self) -> list[JsonObject]:
        infos: list[JsonObject] = []
        while True:
            page = await self._request(f"LIST.{self._stream}", {"offset": len(infos)})
            if missing := page.get("missing"):
                raise CommandError(
                    "unavailable", f"No server of the consumer {missing[0]} is up. Start one, or delete it."
                )
            infos += page["consumers"] or []
            if not page["consumers"] or len(infos) >= page["total"]:
                return infos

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
        bus = self._streams.bus

        def acknowledge(message: Msg) -> None:
            bus.publish(message.reply, b"+ACK")

        puller = Puller(bus.nc, self._streams.api_prefix, self._stream, name, acknowledge)
        await puller.open()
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
                if batch := min(waiting, _BATCH, config.get("max_batch") or _BATCH):
                    await puller.pull(batch, wait_s=min(_PULL_S, config.get("max_expires", 0) / 1e9 or _PULL_S))
        finally:
            await puller.close()

    async def _request(self, call: str, body: JsonObject | None = None) -> JsonObject:
        """Empty if there is no such consumer."""
        try:
            return await self._streams.ask(f"CONSUMER.{call}", JsonObject, body, allow=(NO_CONSUMER,))
        except Refused:
            return {}


def _position_of(info: JsonObject) -> ConsumerPosition:
    done = info["ack_floor" if info["num_ack_pending"] else "delivered"]["stream_seq"]
    return ConsumerPosition(max(done, info["config"].get("opt_start_seq", 0) - 1), info["config"])
