"""The caller's side of one remote tool call. docs/remote-tools.md describes the exchange."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

import msgspec
import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg

from turnstream.agents.calling.containment import CallFailed, describe
from turnstream.agents.calling.starting import confirm_start
from turnstream.agents.tools.results import as_reply, error_reply
from turnstream.bus.nats_py import max_body_bytes
from turnstream.protocol import tools
from turnstream.protocol.commands import Schedule, Unschedule
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_REQUEST_BYTES
from turnstream.protocol.replies import ErrorDetail, ErrorReply
from turnstream.protocol.subjects import ERROR_HEADER
from turnstream.protocol.tools import (
    TRACEPARENT,
    GuestGone,
    NestedCall,
    ToolContext,
    ToolEntry,
    ToolReply,
    ToolRequest,
    ToolSpec,
)
from turnstream.protocol.wire import JsonObject, clip, encode, parse_object

T = TypeVar("T")

MAX_CALLBACKS = 256
"""Nested calls and entries of one call that are handled at once. The rest wait their turn."""


class Inbox:
    """Subjects for one exchange. They lie under the subject of the request, so a responder needs one permission."""

    def __init__(self, nc: Nats, subject: str) -> None:
        self.id = secrets.token_hex(12)
        self.prefix = f"{subject}.callback.{self.id}"
        self.reply_subject = f"{self.prefix}.reply"
        self._nc = nc

    async def __aenter__(self) -> Self:
        self._cancellations = _cancellations()
        self._subscription = await self._nc.subscribe(f"{self.prefix}.>")
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(nats.errors.Error):  # The connection closed first.
            await self._subscription.unsubscribe()

    async def next(self) -> Msg:
        # nats-py swallows a cancellation that comes while a publish waits for a busy connection.
        if _cancellations() > self._cancellations:
            raise asyncio.CancelledError
        return await self._subscription.next_msg(timeout=None)


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def no_responders(message: Msg) -> bool:
    return not message.data and (message.headers or {}).get("Status") == "503"


class RemoteCall:
    def __init__(self, nc: Nats, subject: str, spec: ToolSpec, ctx: ToolContext) -> None:
        self._nc, self._subject, self._spec, self._ctx = nc, subject, spec, ctx
        self._inbox = Inbox(nc, subject)
        self._cancel_subject = f"{subject}.cancel.{self._inbox.id}"
        self._waiting_for_responder = False
        self._reply_so_far = bytearray()
        self._unsent_chunks: dict[str, list[bytes]] = {}
        self._slots = asyncio.Semaphore(MAX_CALLBACKS)

    async def run(self, args: JsonObject, watchdog: Callable[[], Coroutine[Any, Any, None]] | None = None) -> ToolReply:
        """Send the call, and serve its callbacks until the reply comes. The watchdog runs meanwhile, and may raise."""
        ctx = self._ctx
        request = ToolRequest(
            session_id=ctx.session_id,
            run_id=ctx.run_id,
            tool_call_id=ctx.tool_call_id,
            args=args,
            idempotency_key=ctx.idempotency_key,
            metadata=ctx.metadata,
            wait_id=ctx.wait_id,
            tenant=ctx.tenant,
        )
        body, limit_bytes = encode(request), max_body_bytes(self._nc)
        if len(body) > limit_bytes:
            return error_reply(f"The call has {len(body):,} bytes, and this tool takes {limit_bytes:,}. Send less.")
        try:
            async with self._inbox, asyncio.TaskGroup() as group:
                side_tasks = {group.create_task(watchdog())} if watchdog else set()
                reply = await self._exchange(body, group, side_tasks)
                for task in side_tasks:
                    task.cancel()
                return reply
        except BaseException as error:
            if self._waiting_for_responder:
                error.add_note(f"The tool did not run: nothing serves {self._subject}.")
            with contextlib.suppress(nats.errors.Error):
                await self._nc.publish(self._cancel_subject)
            if isinstance(error, BaseExceptionGroup):
                raise error.exceptions[0] from None
            raise

    async def _exchange(self, body: bytes, group: asyncio.TaskGroup, side_tasks: set[asyncio.Task[None]]) -> ToolReply:
        headers = {
            tools.CALLBACK_HEADER: self._inbox.prefix,
            tools.CANCEL_HEADER: self._cancel_subject,
            tools.DEADLINE_HEADER: str(int((time.time() + self._spec.timeout_s) * 1000)),
        }
        if TRACEPARENT.fullmatch(self._ctx.traceparent or ""):
            headers[tools.TRACEPARENT_HEADER] = str(self._ctx.traceparent)
        delay_s = 0.05
        await confirm_start(self._ctx)
        await self._nc.publish(self._subject, body, self._inbox.reply_subject, headers)
        while True:
            message = await self._inbox.next()
            match message.subject.removeprefix(f"{self._inbox.prefix}.").split("."):
                case ["reply"] if no_responders(message):
                    self._waiting_for_responder = True
                    await asyncio.sleep(delay_s)
                    self._waiting_for_responder = False
                    delay_s = min(delay_s * 2, 1.0)
                    await confirm_start(self._ctx)
                    await self._nc.publish(self._subject, body, self._inbox.reply_subject, headers)
                case ["reply"]:
                    return self._read_reply(message)
                case ["chunk"]:
                    self._reply_so_far += message.data
                    if len(self._reply_so_far) > MAX_REQUEST_BYTES:
                        raise CallFailed(f"The tool's reply is larger than {MAX_REQUEST_BYTES:,} bytes.")
                    await self._answer(message, [b"{}"])
                case ["more", _] if message.subject in self._unsent_chunks:
                    await self._answer(message, self._unsent_chunks.pop(message.subject))
                case ["progress"]:
                    with contextlib.suppress(CommandError):  # A malformed update is not worth failing the call for.
                        await self._ctx.progress(as_reply(_decode(message.data, ToolReply)).result)
                case ["call" | "entry" | "schedule" | "unschedule" as verb]:
                    await self._slots.acquire()
                    task = group.create_task(self._serve(verb, message))
                    side_tasks.add(task)
                    task.add_done_callback(side_tasks.discard)

    def _read_reply(self, message: Msg) -> ToolReply:
        try:
            fields = _fields(bytes(self._reply_so_far) + message.data)
            return _convert({"content": []} | fields if "defer" in fields else fields, ToolReply)
        except CommandError as error:
            if failure := (message.headers or {}).get(ERROR_HEADER):  # A NATS micro service fails this way.
                return error_reply(failure)
            return error_reply(f"The tool's reply is malformed, so its outcome is unknown: {error}")

    async def _serve(self, verb: str, message: Msg) -> None:
        answer: object = {}
        try:
            if verb == "call":
                nested = _decode(message.data, NestedCall)
                answer = await self._ctx.call(nested.name, **nested.args)
            elif verb == "entry":
                entry = _decode(message.data, ToolEntry)
                await self._ctx.append_entry(entry.custom_type, entry.data)
            elif verb == "schedule":
                answer = await self._ctx._send_command(_decode(message.data, Schedule))
            else:
                answer = await self._ctx._send_command(_decode(message.data, Unschedule))
        except GuestGone:
            raise
        except Exception as error:  # A local tool would see this exception, so a remote one gets it as an answer.
            code = error.code if isinstance(error, CommandError) else "failed"
            answer = ErrorReply(error=ErrorDetail(code=code, message=describe(error)))
        finally:
            self._slots.release()
        await self._answer(message, tools.chunks(encode(answer), self._nc.max_payload))

    async def _answer(self, message: Msg, chunks: list[bytes]) -> None:
        # The sender chooses the reply subject, and must not use the worker's rights to reach commands or JetStream.
        namespace = self._subject.partition(".")[0]
        if not message.reply or message.reply.startswith(("$", f"{namespace}.")):
            return
        headers = None
        if len(chunks) > 1:
            more = f"{self._inbox.prefix}.more.{secrets.token_hex(8)}"
            self._unsent_chunks[more], headers = chunks[1:], {tools.MORE_HEADER: more}
        await self._nc.publish(message.reply, chunks[0], headers=headers)


def _decode(data: bytes, kind: type[T]) -> T:
    return _convert(_fields(data), kind)


def _fields(data: bytes) -> JsonObject:
    # Many languages write an absent option as null, and by now the tool has acted.
    return {key: value for key, value in parse_object(data).items() if value is not None}


def _convert(fields: JsonObject, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise CommandError("invalid_request", f"{clip(str(error), 300)}.") from None
