"""Requests and replies of any size over core NATS, so that nothing of them is stored.

What fits in one message is sent as it is. Otherwise the asker listens on a subject of its own, from which the other
side takes the request in pieces, and to which it gives the reply in pieces.
"""

from collections.abc import Awaitable, Callable

from nats.aio.msg import Msg

from turnstream.bus.core import Bus
from turnstream.protocol.wire import split

_TAKE, _GIVE = b"<", b">"
_HEADING_BYTES = 256


async def ask(bus: Bus, subject: str, data: bytes, timeout_s: float) -> bytes:
    """Raises NoAnswer."""
    pieces, given = list(split(data, bus.max_bytes - _HEADING_BYTES)), list[bytes]()

    async def exchange(message: Msg) -> None:
        kind, rest = message.data[:1], message.data[1:]
        if kind == _GIVE:
            given.append(rest)
        bus.publish(message.reply, pieces[int(rest)] if kind == _TAKE else b"")

    subscription = await bus.subscribe(inbox := bus.nc.new_inbox(), exchange)
    try:
        last = await bus.request(subject, b"%s %d %s" % (inbox.encode(), len(pieces), pieces[0]), None, timeout_s)
    finally:
        await bus.unsubscribe(subscription)
    return b"".join([*given, last])


async def answer(bus: Bus, message: Msg, handle: Callable[[bytes], Awaitable[bytes]]) -> None:
    """Raises NoAnswer if the asker has gone."""
    inbox, count, first = message.data.split(b" ", 2)
    rest = [await bus.request(inbox.decode(), _TAKE + b"%d" % index) for index in range(1, int(count))]
    *earlier, last = split(await handle(b"".join([first, *rest])), bus.max_bytes - _HEADING_BYTES)
    for piece in earlier:
        await bus.request(inbox.decode(), _GIVE + piece)
    bus.publish(message.reply, last)
