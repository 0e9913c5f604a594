"""The JetStream calls that the store makes, each with a deadline, and with the server's errors as ours.

They are raw API requests because nats-py's manager reads one message at a time, and its publishes cannot be pipelined
with a timeout. All reads go to the stream's leader, since a replica may be behind.
"""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from nats.aio.msg import Msg

from turnstream.bus.api import NO_CONSUMER, NO_STREAM, Api, ApiError, Refused
from turnstream.bus.core import REQUEST_TIMEOUT_S, Bus, Headers, NoAnswer
from turnstream.bus.pulls import Delivery, Puller
from turnstream.bus.retry import RetryDeadline
from turnstream.bus.server import may_cross_a_leaf_link
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, split

logger = logging.getLogger(__name__)

PIPELINE = 64

EXPECTED_SEQ = "Nats-Expected-Last-Sequence"
EXPECTED_SUBJECT_SEQ = "Nats-Expected-Last-Subject-Sequence"

_LIST_TIMEOUT_S = 6.0
"""A cluster waits 4 s for a stream or a consumer whose servers are silent, and only then answers without it."""
_SUBJECT_BYTES = 256
"""More than one of our subjects takes in a listing."""
_PAST_ANY_OFFSET = 2**31 - 1
_PULL, _PULL_BYTES, _MAX_EMPTY_PULLS = 1_000, 4 * 2**20, 3
_CONSUMER_IDLE_NS = 30 * 10**9

_NO_MESSAGE, _NAME_IN_USE = 10037, 10058
_NOT_DELETED = (10043, 10057)
_CONFLICTS = (10070, 10071, 10164)
_CANNOT_REPLICATE = (10005, 10074, 10120)  # Too few servers, no cluster, and no such tier in the account.
_FULL = (10023, 10028, 10047, 10077, 10002)
_PASSING = (10008, 10009, 10118, 10158, 10167, 10202)
_TOO_MANY_STREAMS, _TOO_MANY_CONSUMERS, _TOO_MANY_UNACKNOWLEDGED, _INVALID_STREAM = 10027, 10026, 10121, 10052


class Conflict(Exception):
    """The stream was not as the write expected."""


class NoStream(CommandError):
    def __init__(self, stream: str) -> None:
        super().__init__("unavailable", f"The stream {stream} does not exist. Restart the services to create it.")


class StoreFull(CommandError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            "unavailable",
            f"The store is full ({cause}), so nothing was written. Delete the sessions that are no longer needed, "
            "free disk space, or raise the NATS server's max_file_store or the account's max_file.",
        )


class TooManyStreams(CommandError):
    def __init__(self) -> None:
        super().__init__(
            "unavailable",
            "The NATS account has as many streams as it may, and each session at work needs one. "
            "Send the request again when others have finished, or raise the account's max_streams.",
        )


class CannotReplicate(CommandError):
    def __init__(self, cause: str) -> None:
        super().__init__("unavailable", f"NATS cannot keep that many copies of a stream: {cause}.")


class Stored(NamedTuple):
    seq: int
    subject: str
    data: bytes
    raw_headers: bytes = b""

    def header(self, name: str) -> str:
        return self.raw_headers.decode().partition(f"\r\n{name}:")[2].partition("\r\n")[0].strip()


class StreamStat(NamedTuple):
    name: str
    last_seq: int
    changed_ms: int


class _Message(Struct):
    seq: int
    subject: str
    data: bytes = b""
    hdrs: bytes = b""


class _State(Struct):
    last_seq: int
    last_ts: datetime
    subjects: dict[str, int] | None = None


class _Reply(Struct):
    """Every field that is read from any reply."""

    error: ApiError | None = None
    seq: int = 0
    message: _Message | None = None
    config: dict[str, Any] | None = None
    created: datetime | None = None
    state: _State | None = None
    streams: list["_Reply"] | None = None
    missing: list[str] | None = None
    total: int = 0


_decode = msgspec.json.Decoder(_Reply).decode

T = TypeVar("T")


class Streams:
    def __init__(self, bus: Bus, replicas: int, *, overwrite_erased: bool = False) -> None:
        self.bus, self.api = bus, Api.on_bus(bus)
        self.api_prefix = self.api.prefix
        self.replicas, self.overwrites_erased = replicas, overwrite_erased

    async def create(self, name: str, subject: str, **config: Any) -> None:
        """Create the stream, unless it exists."""
        config |= {"name": name, "subjects": [subject], "storage": "file", "num_replicas": self.replicas}
        call, tolerated = f"STREAM.CREATE.{name}", (_NAME_IN_USE, _TOO_MANY_STREAMS)
        error = (await self._api(call, config, allow=(*tolerated, _INVALID_STREAM))).error
        if error and error.err_code == _INVALID_STREAM:
            # The server may cap the duplicate window. Asked for none, it gives the longest that it allows.
            config.pop("duplicate_window", None)
            error = (await self._api(call, config, allow=tolerated)).error
        # Some servers count the streams before they look whether this one exists.
        if error and error.err_code == _TOO_MANY_STREAMS and await self.description(name) is None:
            raise TooManyStreams

    async def description(self, name: str) -> str | None:
        """None if there is no such stream."""
        config = (await self._api(f"STREAM.INFO.{name}", None, allow=(NO_STREAM,))).config
        return config.get("description", "") if config else None

    async def ensure(self, name: str, subject: str, **config: Any) -> None:
        """As `create`, for a stream that probably exists. A cluster that is a node short can create nothing."""
        if (await self._api(f"STREAM.INFO.{name}", None, allow=(NO_STREAM,))).error:
            await self.create(name, subject, **config)

    async def config(self, name: str) -> dict[str, Any]:
        return (await self._api(f"STREAM.INFO.{name}", None)).config or {}

    async def check_replicas(self, probe_name: str, replicas: int) -> None:
        """Raises if NATS cannot keep that many. It creates a stream, since a lone 2.10 server accepts any update."""
        await self._api(f"STREAM.CREATE.{probe_name}", {"name": probe_name, "num_replicas": replicas})
        await self.drop(probe_name)

    async def add_replicas(self, name: str, at_least: int) -> None:
        config = await self.config(name)
        if config["num_replicas"] < at_least:
            await self._api(f"STREAM.UPDATE.{name}", config | {"num_replicas": at_least})

    async def set_max_age(self, name: str, max_age_s: float) -> None:
        config = await self.config(name)
        if config["max_age"] != (max_age := int(max_age_s * 1e9)):
            window = min(config["duplicate_window"], max_age)
            await self._api(f"STREAM.UPDATE.{name}", config | {"max_age": max_age, "duplicate_window": window})

    async def drop(self, name: str) -> None:
        await self._api(f"STREAM.DELETE.{name}", None, allow=(NO_STREAM,))

    async def stats(self, subject: str, *, whole: bool = False) -> list[StreamStat]:
        """The streams that hold this subject. One whose servers are silent is left out, or with `whole` is an error."""
        found: dict[str, StreamStat] = {}
        offset, deadline = 0, RetryDeadline()
        while True:
            page = await self._api("STREAM.LIST", {"subject": subject, "offset": offset})
            infos, missing = page.streams or [], page.missing or []
            if whole and missing:
                await deadline.pause(f"no server of the stream {missing[0]} is up")
                continue
            for info in infos:
                assert info.config and info.state and info.created
                changed_ms = int(max(info.created, info.state.last_ts).timestamp() * 1000)
                found[info.config["name"]] = StreamStat(info.config["name"], info.state.last_seq, changed_ms)
            if not (listed := len(infos) + len(missing)) or offset + listed >= page.total:
                return list(found.values())
            # Pages overlap, since a stream that is dropped between two moves those after it up.
            offset += listed - listed // 4

    async def subjects(self, stream: str, pattern: str) -> list[str]:
        async def page_at(offset: int) -> _Reply:
            return await self._api(f"STREAM.INFO.{stream}", {"subjects_filter": pattern, "offset": offset})

        # The server puts up to 100,000 subjects in one reply, and a reply past max_payload cuts a leaf link.
        if may_cross_a_leaf_link(self.bus):
            count = (await page_at(_PAST_ANY_OFFSET)).total
            if count * _SUBJECT_BYTES > self.bus.max_bytes:
                return sorted({one.subject async for one in self.scan_heads(stream, pattern)})
        found: list[str] = []
        while True:
            page = await page_at(len(found))
            assert page.state
            found += page.state.subjects or ()
            if not page.state.subjects or len(found) >= page.total:
                return found

    def send(self, subject: str, data: bytes, headers: Headers = None) -> "asyncio.Future[bytes]":
        """Start a publish. Those started with no await between them reach the server together, in order."""
        return self.bus.request(subject, data, headers)

    @staticmethod
    def acknowledged(answer: bytes) -> int:
        """The sequence that a publish got. `NoAnswer` means that it may or may not be stored."""
        reply = _decode(answer)
        if error := reply.error:
            raise Conflict if error.err_code in _CONFLICTS else _failure(error)
        if not reply.seq:
            raise NoAnswer("the server acknowledged a message that it has not stored")
        return reply.seq

    async def publish(self, subject: str, data: bytes, headers: Headers = None) -> int:
        """Publish until it is acknowledged. Only for a write that is harmless if it lands twice."""
        deadline = RetryDeadline()
        while True:
            try:
                return self.acknowledged(await self.send(subject, data, headers))
            except NoAnswer as cause:
                await deadline.pause(cause)

    async def swap(self, subject: str, data: bytes, revision: int) -> int | None:
        """Replace the subject's message if it is at this revision. None may also follow an attempt that did land."""
        try:
            return await self.publish(subject, data, {EXPECTED_SUBJECT_SEQ: str(revision)})
        except Conflict:
            return None

    async def at(self, stream: str, seqs: Iterable[int]) -> list[Stored]:
        """The messages at these sequences, less any that are gone."""
        wanted, found = list(seqs), []
        for batch in split(wanted, PIPELINE):
            found += await asyncio.gather(*(self._get(stream, {"seq": seq}) for seq in batch))
        return [message for message in found if message]

    async def last(self, stream: str, subject: str) -> Stored | None:
        return await self._get(stream, {"last_by_subj": subject})

    async def next(self, stream: str, pattern: str, seq: int) -> Stored | None:
        """The first match at or after `seq`."""
        return await self._get(stream, {"next_by_subj": pattern, "seq": seq})

    async def scan(self, stream: str, pattern: str, seq: int = 1) -> AsyncIterator[Stored]:
        while message := await self.next(stream, pattern, seq):
            yield message
            seq = message.seq + 1

    async def scan_heads(self, stream: str, pattern: str) -> AsyncIterator[Stored]:
        """As `scan`, but bodies may be left out. On a leaf link they are, since a large one would cut it."""
        after = 0
        if may_cross_a_leaf_link(self.bus):
            async for batch in self.skim(stream, after, filter_subject=pattern, headers_only=True):
                for message in batch:
                    yield message
                after = batch[-1].seq
        async for message in self.scan(stream, pattern, after + 1):
            yield message

    async def skim(self, stream: str, after: int, **config: Any) -> AsyncGenerator[list[Stored], None]:
        """The messages after this sequence, in batches. It is five times as fast as `at`, and needs no base64.

        It skips none, but may stop early, as in an account that may have no more consumers. The caller reads the rest.
        """
        config |= {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": _CONSUMER_IDLE_NS,
            "num_replicas": 1,
            "mem_storage": True,
        }
        try:
            info = await self.api.ask(
                f"CONSUMER.CREATE.{stream}", JsonObject, {"stream_name": stream, "config": config}
            )
        except (NoAnswer, Refused):
            return
        batch, delivered, pending, empty_pulls = list[Stored](), 0, info["num_pending"], 0

        def take(message: Msg) -> None:
            nonlocal delivered, pending
            delivery = Delivery.of(message)
            if delivery.consumer_seq == delivered + 1:  # Otherwise one was lost, and nothing after it is taken.
                delivered, pending = delivery.consumer_seq, delivery.pending
                lines = "".join(f"\r\n{name}: {value}" for name, value in (message.headers or {}).items())
                headers = f"NATS/1.0{lines}\r\n\r\n".encode() if lines else b""
                batch.append(Stored(delivery.stream_seq, message.subject, message.data, headers))

        puller = Puller(self.bus.nc, self.api_prefix, stream, info["name"], take)
        await puller.open()
        try:
            while pending and empty_pulls < _MAX_EMPTY_PULLS:  # In a cluster, a new consumer may not answer at once.
                await puller.pull(_PULL, max_bytes=_PULL_BYTES)
                pulled, batch, empty_pulls = batch, [], 0 if batch else empty_pulls + 1
                if pulled:
                    yield pulled
        finally:
            await puller.close()
            self.bus.publish(
                f"{self.api_prefix}.CONSUMER.DELETE.{stream}.{info['name']}", reply=self.bus.nc.new_inbox()
            )

    async def last_seq(self, stream: str) -> int:
        state = (await self._api(f"STREAM.INFO.{stream}", None)).state
        assert state
        return state.last_seq

    async def remove(self, stream: str, seq: int, *, erase: bool = False) -> None:
        """Delete one message. With `erase`, the server also overwrites it on disk, if the operator wants that.

        nats-server 2.15 overwrites a message by writing its whole block anew, which is megabytes.
        """
        body = {"seq": seq, "no_erase": not (erase and self.overwrites_erased)}
        await self._api(f"STREAM.MSG.DELETE.{stream}", body, allow=_NOT_DELETED)

    async def purge(self, stream: str, pattern: str) -> None:
        """Erase every match. The server's own purge is quicker, but overwrites nothing."""
        if self.overwrites_erased:
            async for message in self.scan(stream, pattern):
                await self.remove(stream, message.seq, erase=True)
        else:
            await self._api(f"STREAM.PURGE.{stream}", {"filter": pattern})

    async def purge_through(self, stream: str, pattern: str, seq: int) -> None:
        """Remove every match up to this sequence, in one step. Nothing is overwritten."""
        await self._api(f"STREAM.PURGE.{stream}", {"filter": pattern, "seq": seq + 1})

    async def ensure_consumer(self, stream: str, name: str, **config: Any) -> dict[str, Any]:
        """Create the consumer unless it exists, and return its settings, which the server's limits may have lowered."""
        reply = await self._api(f"CONSUMER.INFO.{stream}.{name}", None, allow=(NO_CONSUMER,))
        config |= {"durable_name": name, "ack_policy": "explicit", "deliver_policy": "all"}
        call, body = f"CONSUMER.DURABLE.CREATE.{stream}.{name}", {"stream_name": stream, "config": config}
        while reply.error:  # Server and account may each have a limit, and only the refusal tells the server's.
            reply = await self._api(call, body, allow=(_TOO_MANY_UNACKNOWLEDGED,))
            if reply.error:
                limit = re.search(r"\d+", reply.error.description)
                if not limit or int(limit[0]) >= config["max_ack_pending"]:
                    raise _failure(reply.error)
                config["max_ack_pending"] = int(limit[0])
                logger.warning(
                    "The max_ack_pending of NATS lets all workers together hold %s items of %s.%s at once.",
                    *(limit[0], stream, name),
                )
        return reply.config or {}

    async def drop_consumer(self, stream: str, name: str) -> None:
        await self._api(f"CONSUMER.DELETE.{stream}.{name}", None, allow=(NO_CONSUMER,))

    async def _get(self, stream: str, query: dict[str, Any]) -> Stored | None:
        found = (await self._api(f"STREAM.MSG.GET.{stream}", query, allow=(_NO_MESSAGE,))).message
        return Stored(found.seq, found.subject, found.data, found.hdrs) if found else None

    async def _api(self, call: str, body: JsonObject | None, allow: tuple[int, ...] = ()) -> _Reply:
        try:
            return await self.ask(call, _Reply, body, allow)
        except Refused as refusal:
            return _Reply(error=refusal.error)

    async def ask(self, call: str, kind: type[T], body: JsonObject | None = None, allow: tuple[int, ...] = ()) -> T:
        """Ask until JetStream answers. A refusal with a code in `allow` is raised as it is, and any other as ours."""
        deadline = RetryDeadline()
        timeout_s = _LIST_TIMEOUT_S if call.startswith(("STREAM.LIST", "CONSUMER.LIST")) else REQUEST_TIMEOUT_S
        while True:
            try:
                return await self.api.ask(call, kind, body, timeout_s)
            except Refused as refusal:
                if refusal.error.err_code in allow:
                    raise
                if refusal.error.err_code == NO_STREAM:
                    raise NoStream(call.rpartition(".")[2]) from None
                if not isinstance(failure := _failure(refusal.error), NoAnswer):
                    raise failure from None
                await deadline.pause(failure)
            except NoAnswer as cause:
                await deadline.pause(cause)


def _failure(error: ApiError) -> Exception:
    if error.err_code in _PASSING:
        return NoAnswer(error.description)
    if error.err_code in _CANNOT_REPLICATE:
        return CannotReplicate(error.description)
    if error.err_code in _FULL:
        return StoreFull(error.description)
    if error.err_code == _TOO_MANY_CONSUMERS:
        return CommandError(
            "unavailable", "Each agent and feed reader needs a consumer. Raise the NATS account's max_consumers."
        )
    return CommandError("unavailable", f"JetStream refused: {error.description} ({error.err_code}).")
