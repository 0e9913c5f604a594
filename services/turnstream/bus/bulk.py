"""Reading a long run of a stream's messages. A consumer does that some five times as fast as requests do."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec
from nats.aio.msg import Msg

from turnstream.bus.core import REQUEST_TIMEOUT_S, NoAnswer
from turnstream.bus.streams import PIPELINE, Stored, Streams
from turnstream.protocol.wire import encode

_PULL = 1_000
_PULL_BYTES = 4 * 2**20
_MAX_EMPTY_PULLS = 3
_CONSUMER_IDLE_NS = 30 * 10**9


async def read_between(streams: Streams, stream: str, after: int, last: int) -> AsyncGenerator[list[Stored], None]:
    """In batches, and in order. A message's headers may be left out, and later messages may be included."""
    if last - after > 4 * PIPELINE:
        # Whatever keeps the consumer from finishing, such as an account that may have no more, leaves the rest below.
        with suppress(NoAnswer):
            async for batch in _pull(streams, stream, after):
                yield batch
                if (after := batch[-1].seq) >= last:
                    return
    while after < last:
        wanted = range(after + 1, min(after + PIPELINE, last) + 1)
        batch = await streams.at(stream, wanted)
        after = wanted[-1]
        if batch:
            yield batch
        elif after < last:
            after = following.seq - 1 if (following := await streams.next(stream, ">", after + 1)) else last


async def _pull(streams: Streams, stream: str, after: int) -> AsyncGenerator[list[Stored], None]:
    """The consumer takes no acknowledgements, and the server removes it once it is idle."""
    bus, api = streams.bus, f"{streams.api_prefix}.CONSUMER"
    config = {
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": after + 1,
        "ack_policy": "none",
        "inactive_threshold": _CONSUMER_IDLE_NS,
        "num_replicas": 1,
        "mem_storage": True,
    }
    created = await bus.request(f"{api}.CREATE.{stream}", encode({"stream_name": stream, "config": config}))
    if not (name := msgspec.json.decode(created).get("name")):
        return
    inbox, pull_ended, batch, delivered = bus.nc.new_inbox(), asyncio.Event(), list[Stored](), 0

    async def take(message: Msg) -> None:
        nonlocal delivered
        if message.reply:
            tokens = message.reply.split(".")
            _, seq, count = tokens[4:7] if len(tokens) == 9 else tokens[6:9]
            if int(count) == delivered + 1:  # Otherwise one was lost, and nothing after it is taken.
                delivered += 1
                batch.append(Stored(int(seq), message.subject, message.data))
        if not message.reply or len(batch) >= _PULL:
            pull_ended.set()

    subscription = await bus.subscribe(inbox, take)
    try:
        empty_pulls = 0
        while empty_pulls < _MAX_EMPTY_PULLS:
            pull_ended.clear()
            pull = {"batch": _PULL, "max_bytes": _PULL_BYTES, "no_wait": True}
            bus.publish(f"{api}.MSG.NEXT.{stream}.{name}", encode(pull), inbox)
            with suppress(TimeoutError):
                await asyncio.wait_for(pull_ended.wait(), REQUEST_TIMEOUT_S)
            if batch:
                pulled, batch, empty_pulls = batch, [], 0
                yield pulled
            else:  # In a cluster, a new consumer may not answer at once.
                empty_pulls += 1
                await asyncio.sleep(0.1 * empty_pulls)
    finally:
        await bus.unsubscribe(subscription)
        bus.publish(f"{api}.DELETE.{stream}.{name}", reply=inbox)
