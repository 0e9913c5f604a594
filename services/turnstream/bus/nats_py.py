"""What nats-py lacks. It takes private attributes, so pyproject.toml bounds its version."""

from typing import Any

import nats.errors
from nats.aio.client import DEFAULT_FLUSH_TIMEOUT
from nats.aio.client import Client as Nats
from nats.aio.subscription import Subscription

from turnstream.protocol.limits import HEADER_ROOM_BYTES

_PASSING_ERRORS = ("slow consumer", "maximum payload", "connections exceeded", "maximum control line")


class RecoveringNats(Nats):
    """nats-py closes for good when the server drops it with an error. After these errors, a new connection works."""

    async def _process_err(self, err_msg: str) -> None:
        if any(passing in err_msg.lower() for passing in _PASSING_ERRORS):
            error = nats.errors.Error(f"nats: {err_msg}")
            await self._error_cb(error)
            await self._process_op_err(error)
        else:
            await super()._process_err(err_msg)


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
