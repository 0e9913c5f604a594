"""The tool's side of one remote call. docs/remote-tools.md describes the exchange."""

import asyncio
import collections
import contextlib
from typing import Any

import msgspec
import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg

from turnstream.bus.nats_py import max_body_bytes
from turnstream.client.files import RemoteFolder
from turnstream.client.requests import Requester
from turnstream.folders.files import FolderFiles
from turnstream.protocol import tools as wire
from turnstream.protocol.commands import Schedule, Unschedule
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import Files
from turnstream.protocol.messages import ToolResult
from turnstream.protocol.tolerant import read
from turnstream.protocol.tools import ToolContext, ToolReply, ToolRequest
from turnstream.protocol.wire import JsonObject, clip, encode, valid_json, valid_text

_CHUNK_TIMEOUT_S = 30


class ServedCall(ToolContext):
    """A running call. Its context talks to the newest of the workers that asked for it.

    A *step* is a nested call, an entry or a timer, which the tool sends to that worker.
    """

    task: asyncio.Task[None]

    def __init__(self, requester: Requester, request: ToolRequest, message: Msg, timeout_s: float) -> None:
        super().__init__(request, header(message, wire.TRACEPARENT_HEADER))
        self.callers = collections.deque([message], maxlen=16)
        self._requester, self._nc, self._timeout_s = requester, requester.nc, timeout_s
        self._steps: list[tuple[str, bytes]] = []
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    @property
    def files(self) -> Files:
        return FolderFiles(RemoteFolder(self._requester, self.session_id))

    @property
    def _callback(self) -> str | None:
        return header(self.callers[-1], wire.CALLBACK_HEADER)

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
                while more := header(message, wire.MORE_HEADER):
                    message = await self._nc.request(more, timeout=_CHUNK_TIMEOUT_S)
                    chunks.append(message.data)
                if (answer := self._answers.get(position)) and not answer.done():
                    answer.set_result(b"".join(chunks))

        sender = asyncio.create_task(send())
        self._senders.add(sender)
        sender.add_done_callback(self._senders.discard)


async def send_reply(nc: Nats, request: Msg, reply: ToolReply) -> None:
    body = encode(wire.DeferredReply(defer=reply.defer) if reply.defer else reply)
    callback = header(request, wire.CALLBACK_HEADER)
    if not callback and len(body) > max_body_bytes(nc):
        body = encode(failure("The result is too large for one message, and the call has no callback subject."))
    *leading, last = wire.chunks(body, nc.max_payload) if callback else [body]
    with contextlib.suppress(nats.errors.Error):  # The caller has left.
        for chunk in leading:
            await nc.request(f"{callback}.chunk", chunk, timeout=_CHUNK_TIMEOUT_S)
        await nc.publish(request.reply, last)


def failure(text: str) -> ToolReply:
    return ToolReply(content=text, is_error=True)


def header(message: Msg, name: str) -> str | None:
    return (message.headers or {}).get(name)
