"""The event stream as an HTTP response."""

import time
from contextlib import aclosing, suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnstream.gateway.access.door import Door
from turnstream.gateway.access.tokens import Grant
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.streams.channels import Channels
from turnstream.gateway.streams.watching import WRITE_BYTES, watch
from turnstream.protocol.errors import CommandError

# Without these, a compressing proxy and nginx would hold events back until their buffers fill.
HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


class EventStream(Response):
    """Ends with its session, its token or the gateway, or when its watcher leaves or is too slow."""

    media_type = "text/event-stream"

    def __init__(
        self, channels: Channels, open_requests: OpenRequests, door: Door, *, after: int, head: int, grant: Grant
    ) -> None:
        self.init_headers(HEADERS)
        self._channels, self._open_requests, self._door = channels, open_requests, door
        self._after, self._head, self._grant = after, head, grant

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._channels.join(self._door.session_id, self._head) as mailbox:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            # The status is sent, so all that can be done about a failure is to end. The watcher then resumes.
            with suppress(CommandError):
                async with (
                    self._open_requests.while_wanted(Request(scope, receive), self._grant.expires_at_s - time.time()),
                    aclosing(watch(mailbox, self._after, self._door)) as events,
                ):
                    await write(send, b"retry: 1000\n\n")
                    async for data in events:
                        await write(send, data)
        await send({"type": "http.response.body"})


async def write(send: Send, data: bytes) -> None:
    # In slices, since the server takes any one write whole, however slow the reader.
    for start in range(0, len(data), WRITE_BYTES):
        await send({"type": "http.response.body", "body": data[start : start + WRITE_BYTES], "more_body": True})
