"""The event stream as an HTTP response."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnstream.gateway.access.door import Door
from turnstream.gateway.access.tokens import Grant
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.streams.channels import Channels, Frame, Mailbox, server_sent
from turnstream.gateway.streams.watching import HEARTBEAT_S, WRITE_BYTES, watch
from turnstream.protocol.errors import CommandError
from turnstream.protocol.http import LogRestored
from turnstream.protocol.views import View
from turnstream.protocol.wire import encode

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
                left_s = self._grant.expires_at_s - time.time()
                async with self._open_requests.while_wanted(Request(scope, receive), left_s):
                    await write(send, self._events(mailbox))
        await send({"type": "http.response.body"})

    async def _events(self, mailbox: Mailbox) -> AsyncGenerator[bytes, None]:
        yield b"retry: 1000\n\n"
        async with aclosing(watch(mailbox, self._after)) as batches:
            async for frames in batches:
                yield b"".join([await self._shown(frame) for frame in frames])
        if mailbox.channel.log_went_back:
            yield b"id: 0\ndata: %b\n\n" % encode(LogRestored(session_id=self._door.session_id))

    @cached_property
    def _shared_view(self) -> View:
        """Tokens that differ only in their actor are shown the same of an event that names none."""
        return replace(self._door.view, actor=None)

    async def _shown(self, frame: Frame) -> bytes:
        """The first watcher with a view applies it for all that have the same."""
        door = self._door
        if door.view.kind == "full":
            return frame.data
        view = door.view if "actor" in frame.event else self._shared_view
        if view not in frame.shown:
            event = await door.event(frame.event)
            frame.shown[view] = server_sent(event) if event else b""
        elif "seq" in frame.event:
            door.inputs.see(frame.event)
        return frame.shown[view]


async def write(send: Send, events: AsyncGenerator[bytes, None]) -> None:
    """Send a stream's body. In place of an empty piece goes a heartbeat, if the stream has been quiet."""
    written_at = time.monotonic()
    async with aclosing(events):
        async for data in events:
            if not data and time.monotonic() - written_at >= HEARTBEAT_S / 2:
                data = b": heartbeat\n\n"
            # In slices, since the server takes any one write whole, however slow the reader.
            for start in range(0, len(data), WRITE_BYTES):
                await send({"type": "http.response.body", "body": data[start : start + WRITE_BYTES], "more_body": True})
                written_at = time.monotonic()
