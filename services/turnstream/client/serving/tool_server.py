"""Takes the requests for some tools off the bus, and runs each call once."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping

import msgspec
import nats.errors
from cachetools import TTLCache
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from turnstream.bus.nats_py import drain, flush
from turnstream.client.requests import Requester
from turnstream.client.serving.served_call import ServedCall, failure, header, send_reply
from turnstream.protocol import tools as wire
from turnstream.protocol.errors import CommandError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import Tool, ToolReply, ToolRequest
from turnstream.protocol.wire import clip, parse_object

_QUEUE_GROUP = "turnstream"
_STOP_S = 5


class ToolServer:
    """Runs the calls that arrive for some tools. A repeated request joins the call that is already running."""

    def __init__(self, nc: Nats, subjects: Subjects, max_calls: int) -> None:
        self._requester = Requester(nc, subjects)
        self._nc, self._max_calls = nc, max_calls
        self._requests: list[Subscription] = []
        self._cancels: list[Subscription] = []
        self._running: dict[tuple[str, str], ServedCall] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # A cancellation comes on a subscription of its own, so it can overtake its request.
        self._cancelled: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=60)
        self._reply_if_stopped: ToolReply | None = None

    async def start(self, tools: Mapping[str, Tool]) -> None:
        for subject, tool in tools.items():
            self._cancels.append(await self._nc.subscribe(f"{subject}.cancel.*", cb=self._on_cancel))
            on_request = functools.partial(self._on_request, tool)
            self._requests.append(await self._nc.subscribe(subject, queue=_QUEUE_GROUP, cb=on_request))
        await flush(self._nc)

    async def stop(self, drain_s: float | None) -> None:
        """With no `drain_s`, calls end at once and unanswered: a guest's run then waits to be resumed."""
        try:
            if drain_s is not None and self._nc.is_connected:
                self._reply_if_stopped = failure(
                    "The tool's service stopped during the call, so its outcome is unknown."
                )
                with contextlib.suppress(TimeoutError, nats.errors.Error):
                    async with asyncio.timeout(_STOP_S):
                        await drain(self._nc, self._requests)
                if self._tasks:
                    await asyncio.wait(self._tasks, timeout=drain_s)
        finally:
            for subscription in self._requests + self._cancels:
                await unsubscribe(subscription)
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_STOP_S)

    async def _on_request(self, tool: Tool, message: Msg) -> None:
        if not message.reply or header(message, wire.CANCEL_HEADER) in self._cancelled:
            return
        try:
            request = msgspec.convert(parse_object(message.data), ToolRequest)
        except (CommandError, msgspec.ValidationError) as error:
            await send_reply(self._nc, message, failure(f"The request is malformed: {clip(str(error), 300)}"))
            return
        key = (tool.spec.name, request.idempotency_key)
        if call := self._running.get(key):
            call.join(message)
        elif len(self._tasks) >= self._max_calls:
            await send_reply(self._nc, message, failure("The tool did not run: its service is busy. Try later."))
        else:
            call = self._running[key] = ServedCall(self._requester, request, message, tool.spec.timeout_s)
            call.task = asyncio.create_task(self._run(tool, request, call))
            self._tasks.add(call.task)
            call.task.add_done_callback(self._tasks.discard)

    async def _run(self, tool: Tool, request: ToolRequest, call: ServedCall) -> None:
        reply = None
        try:
            reply = await tool.invoke(request.args, call)
        except asyncio.CancelledError:
            reply = self._reply_if_stopped
        finally:
            call.stop_sending()
            key = (tool.spec.name, request.idempotency_key)
            if self._running.get(key) is call:
                del self._running[key]
        if reply:
            await asyncio.gather(*(send_reply(self._nc, message, reply) for message in call.callers))

    async def _on_cancel(self, message: Msg) -> None:
        self._cancelled[message.subject] = True
        for key, call in list(self._running.items()):
            # An earlier caller is a worker that was replaced, and no longer speaks for the run.
            if header(call.callers[-1], wire.CANCEL_HEADER) == message.subject:
                del self._running[key]
                call.task.cancel()


async def unsubscribe(subscription: Subscription) -> None:
    with contextlib.suppress(nats.errors.Error):  # It was drained, or the connection is closed.
        await subscription.unsubscribe()
