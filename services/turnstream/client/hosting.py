"""Serving tools from this process: as remote tools, or as those of a guest passed by value."""

import asyncio
import collections
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import nats.errors
from cachetools import TTLCache
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from typing_extensions import TypeVar

from turnstream.client.nats_py import drain, flush, max_body_bytes
from turnstream.protocol import tools as wire
from turnstream.protocol.commands import GuestRef, Schedule, Unschedule
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.messages import ToolResult
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tolerant import read
from turnstream.protocol.tools import GuestDefinition, Tool, ToolContext, ToolReply, ToolRequest
from turnstream.protocol.wire import JsonObject, clip, encode, parse_object, valid_json, valid_text

_QUEUE_GROUP = "turnstream"
_CHUNK_TIMEOUT_S = 30
_STOP_S = 5


if TYPE_CHECKING:
    from typing_extensions import TypeForm

_Output_co = TypeVar("_Output_co", covariant=True, default=Any)


class Guest(Protocol[_Output_co]):
    """An `Agent`."""

    @property
    def output_type(self) -> "TypeForm[_Output_co]": ...

    @property
    def output_schema(self) -> JsonObject | None: ...

    def _as_guest(
        self, nc: Nats, subjects: Subjects
    ) -> contextlib.AbstractAsyncContextManager[tuple[GuestDefinition, Mapping[str, Tool]]]: ...


@contextlib.asynccontextmanager
async def serve_tools(
    nc: Nats, subjects: Subjects, tools: Iterable[Tool], *, max_calls: int = 1_000, drain_s: float = 20
) -> AsyncIterator[None]:
    """Serve `@tool` functions as remote tools. Replicas share the calls, and leaving lets running ones finish."""
    served: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise ConfigError(
                f"{getattr(tool, '__name__', type(tool).__name__)} cannot be served. Decorate a function with @tool."
            )
        if served.setdefault(subjects.tool(tool.spec.name), tool) is not tool:
            raise ConfigError(f"Two tools are named {tool.spec.name!r}. Rename one with tool(function, name=...).")
    server = _ToolServer(nc, max_calls)
    try:
        await server.start(served)
        yield
    finally:
        await server.stop(drain_s)


@contextlib.asynccontextmanager
async def serve_guest(nc: Nats, subjects: Subjects, session_id: str, agent: Guest) -> AsyncIterator[GuestRef]:
    """Serve an agent's definition and tools to one session's worker. Leaving cancels the calls still running."""
    token = secrets.token_hex(12)
    async with agent._as_guest(nc, subjects) as (definition, tools), contextlib.AsyncExitStack() as stack:
        body = encode(definition)
        if len(body) > max_body_bytes(nc):
            raise ConfigError(
                f"The guest's instructions and tool schemas have {len(body):,} bytes, and NATS carries "
                f"{max_body_bytes(nc):,}. Shorten them, or host the agent and address it by name."
            )

        async def describe(message: Msg) -> None:
            if message.reply:
                await nc.publish(message.reply, body)

        server = _ToolServer(nc, max_calls=1_000)
        stack.push_async_callback(server.stop, drain_s=None)
        stack.push_async_callback(_unsubscribe, await nc.subscribe(subjects.guest(session_id, token), cb=describe))
        await server.start({subjects.guest(session_id, token, name): tool for name, tool in tools.items()})
        yield GuestRef(name=definition.name, token=token)


class _ToolServer:
    """Runs the calls that arrive for some tools. A repeated request joins the call that is already running."""

    def __init__(self, nc: Nats, max_calls: int) -> None:
        self._nc, self._max_calls = nc, max_calls
        self._requests: list[Subscription] = []
        self._cancels: list[Subscription] = []
        self._running: dict[tuple[str, str], _Call] = {}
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
                self._reply_if_stopped = _failure(
                    "The tool's service stopped during the call, so its outcome is unknown."
                )
                with contextlib.suppress(TimeoutError, nats.errors.Error):
                    async with asyncio.timeout(_STOP_S):
                        await drain(self._nc, self._requests)
                if self._tasks:
                    await asyncio.wait(self._tasks, timeout=drain_s)
        finally:
            for subscription in self._requests + self._cancels:
                await _unsubscribe(subscription)
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_STOP_S)

    async def _on_request(self, tool: Tool, message: Msg) -> None:
        if not message.reply or _header(message, wire.CANCEL_HEADER) in self._cancelled:
            return
        try:
            request = msgspec.convert(parse_object(message.data), ToolRequest)
        except (CommandError, msgspec.ValidationError) as error:
            await _send(self._nc, message, _failure(f"The request is malformed: {clip(str(error), 300)}"))
            return
        key = (tool.spec.name, request.idempotency_key)
        if call := self._running.get(key):
            call.join(message)
        elif len(self._tasks) >= self._max_calls:
            await _send(self._nc, message, _failure("The tool did not run: its service is busy. Try later."))
        else:
            call = self._running[key] = _Call(self._nc, request, message, tool.spec.timeout_s)
            call.task = asyncio.create_task(self._run(tool, request, call))
            self._tasks.add(call.task)
            call.task.add_done_callback(self._tasks.discard)

    async def _run(self, tool: Tool, request: ToolRequest, call: "_Call") -> None:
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
            await asyncio.gather(*(_send(self._nc, message, reply) for message in call.callers))

    async def _on_cancel(self, message: Msg) -> None:
        self._cancelled[message.subject] = True
        for key, call in list(self._running.items()):
            # An earlier caller is a worker that was replaced, and no longer speaks for the run.
            if _header(call.callers[-1], wire.CANCEL_HEADER) == message.subject:
                del self._running[key]
                call.task.cancel()


class _Call(ToolContext):
    """A running call. Its context talks to the newest of the workers that asked for it.

    A *step* is a nested call, an entry or a timer, which the tool sends to that worker.
    """

    task: asyncio.Task[None]

    def __init__(self, nc: Nats, request: ToolRequest, message: Msg, timeout_s: float) -> None:
        super().__init__(request, _header(message, wire.TRACEPARENT_HEADER))
        self.callers = collections.deque([message], maxlen=16)
        self._nc, self._timeout_s = nc, timeout_s
        self._steps: list[tuple[str, bytes]] = []
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    @property
    def _callback(self) -> str | None:
        return _header(self.callers[-1], wire.CALLBACK_HEADER)

    def join(self, message: Msg) -> None:
        """A worker that took the run over expects the call from its start, so it is sent every step again."""
        self.callers.append(message)
        if self._callback:
            self.stop_sending()
            for position in range(len(self._steps)):
                self._send_step(position)

    def stop_sending(self) -> None:
        for sender in self._senders:
            sender.cancel()

    async def progress(self, update: str | ToolResult) -> None:
        if not self._callback:
            return
        max_bytes = max_body_bytes(self._nc)
        try:
            body = encode(update) if isinstance(update, ToolResult) else b""
        except (TypeError, ValueError):
            body = b""
        if not 0 < len(body) <= max_bytes:
            text = update.text if isinstance(update, ToolResult) else str(update)
            body = encode(ToolReply(content=valid_text(clip(text, max_bytes // 7))))  # An escape takes six bytes.
        with contextlib.suppress(nats.errors.Error):  # Progress is at most once.
            await self._nc.publish(f"{self._callback}.progress", body)

    async def call(self, name: str, /, **args: Any) -> ToolReply:
        return read(await self._ask("call", {"name": name, "args": args}), ToolReply)

    async def append_entry(self, custom_type: str, data: Any) -> None:
        await self._ask("entry", {"customType": custom_type, "data": data})

    async def _send_command(self, command: Schedule | Unschedule) -> JsonObject:
        verb = "schedule" if isinstance(command, Schedule) else "unschedule"
        return dict(await self._ask(verb, msgspec.to_builtins(command)))

    async def _ask(self, verb: str, payload: object) -> Any:
        if not self._callback:
            raise CommandError("unavailable", "This call came with no callback subject, so it cannot reach a session.")
        body = encode(valid_json(payload))
        if len(body) > max_body_bytes(self._nc):
            raise CommandError(
                "too_large", f"A remote tool's {verb} may have {max_body_bytes(self._nc):,} bytes. Send less."
            )
        position = len(self._steps)
        self._steps.append((verb, body))
        self._answers[position] = asyncio.get_running_loop().create_future()
        self._send_step(position)
        try:
            answer = msgspec.json.decode(await self._answers[position])
        finally:
            del self._answers[position]
        if error := answer.get("error"):
            raise CommandError(error["code"], error["message"])
        return answer

    def _send_step(self, position: int) -> None:
        verb, body = self._steps[position]

        async def send() -> None:
            # If the worker is gone, the step waits: for its successor to join, or for the tool's timeout.
            with contextlib.suppress(nats.errors.Error):
                message = await self._nc.request(f"{self._callback}.{verb}", body, timeout=self._timeout_s)
                chunks = [message.data]
                while more := _header(message, wire.MORE_HEADER):
                    message = await self._nc.request(more, timeout=_CHUNK_TIMEOUT_S)
                    chunks.append(message.data)
                if (answer := self._answers.get(position)) and not answer.done():
                    answer.set_result(b"".join(chunks))

        sender = asyncio.create_task(send())
        self._senders.add(sender)
        sender.add_done_callback(self._senders.discard)


async def _send(nc: Nats, request: Msg, reply: ToolReply) -> None:
    body = encode(wire.DeferredReply(defer=reply.defer) if reply.defer else reply)
    callback = _header(request, wire.CALLBACK_HEADER)
    if not callback and len(body) > max_body_bytes(nc):
        body = encode(_failure("The result is too large for one message, and the call has no callback subject."))
    *leading, last = wire.chunks(body, nc.max_payload) if callback else [body]
    with contextlib.suppress(nats.errors.Error):  # The caller has left.
        for chunk in leading:
            await nc.request(f"{callback}.chunk", chunk, timeout=_CHUNK_TIMEOUT_S)
        await nc.publish(request.reply, last)


async def _unsubscribe(subscription: Subscription) -> None:
    with contextlib.suppress(nats.errors.Error):  # It was drained, or the connection is closed.
        await subscription.unsubscribe()


def _failure(text: str) -> ToolReply:
    return ToolReply(content=text, is_error=True)


def _header(message: Msg, name: str) -> str | None:
    return (message.headers or {}).get(name)
