"""What nats-py lacks. It takes private attributes, so pyproject.toml bounds its version."""

import re
from typing import Any

import nats.errors
from nats.aio.client import DEFAULT_FLUSH_TIMEOUT
from nats.aio.client import Client as Nats
from nats.aio.subscription import Subscription
from nats.protocol.command import hpub_cmd

from turnstream.protocol.limits import HEADER_ROOM_BYTES

_PASSING_ERRORS = ("slow consumer", "maximum payload", "connections exceeded", "maximum control line")
_PLAIN_HEADERS = re.compile(r"(?:[A-Za-z-]+: [!-~]*\r\n)+")
"""Lines in which nats-py would find nothing to refuse or to change."""


class RecoveringNats(Nats):
    async def _process_err(self, err_msg: str) -> None:
        """nats-py closes for good when the server drops it with an error. After these, a new connection works."""
        if any(passing in err_msg.lower() for passing in _PASSING_ERRORS):
            error = nats.errors.Error(f"nats: {err_msg}")
            await self._error_cb(error)
            await self._process_op_err(error)
        else:
            await super()._process_err(err_msg)

    async def _send_publish(
        self, subject: str, reply: str, payload: bytes, payload_size: int, headers: dict[str, Any] | None
    ) -> None:
        """nats-py checks and encodes headers one by one, which is most of what an event on the feed costs."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()]) if headers else ""
        if not (headers and lines.count("\n") == len(headers) and _PLAIN_HEADERS.fullmatch(lines)):
            await super()._send_publish(subject, reply, payload, payload_size, headers)
            return
        self.stats["out_msgs"] += 1
        self.stats["out_bytes"] += payload_size
        await self._send_command(hpub_cmd(subject, reply, f"NATS/1.0\r\n{lines}\r\n".encode(), payload))
        if self._flush_queue and self._flush_queue.empty():
            await self._flush_pending()


def server_info(nc: Nats) -> dict[str, Any]:
    """What the server last said of itself, such as its `version`, `cluster`, `jetstream` and `domain`."""
    return nc._server_info


def max_body_bytes(nc: Nats) -> int:
    """The largest body that is safe to publish."""
    return nc.max_payload - HEADER_ROOM_BYTES


async def flush(nc: Nats, timeout_s: int = DEFAULT_FLUSH_TIMEOUT) -> None:
    """Wait until the server has everything that was sent so far."""
    # nats-py writes a flush's ping ahead of what it has buffered, so only the second proves anything.
    await nc.flush(timeout_s)
    await nc.flush(timeout_s)


async def drain(nc: Nats, subscriptions: list[Subscription]) -> None:
    """Unsubscribe, and handle every message that the server has already routed to these subscriptions."""
    # nats-py's drain pings ahead of its own UNSUB, and drops what is routed between the two. So that goes first.
    for subscription in subscriptions:
        await nc._send_unsubscribe(subscription._id, limit=0)
    await nc.flush()
    for subscription in subscriptions:
        await subscription.drain()  # type: ignore[no-untyped-call]
