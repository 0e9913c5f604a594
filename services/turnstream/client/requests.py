"""Commands over NATS: resends that take effect once, and large payloads by reference."""

import asyncio
import math
import sys
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypeVar, cast

import msgspec
import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg

from turnstream.bus.nats_py import max_body_bytes
from turnstream.client.outage import Outage
from turnstream.pools import HOLDER_HEADER, NOBODY, current_holder
from turnstream.protocol.commands import (
    NEW_SESSION,
    ROOT_COMMANDS,
    SESSION_COMMANDS,
    Command,
    GetBlob,
    GetEvents,
    PutBlob,
    Write,
)
from turnstream.protocol.errors import CommandError, ErrorCode
from turnstream.protocol.limits import HEADER_ROOM_BYTES, MAX_PAGE, MAX_REQUEST_BYTES, MAX_WAIT_S
from turnstream.protocol.replies import BlobChunk, EventPage, Uploaded
from turnstream.protocol.subjects import NAME, Subjects
from turnstream.protocol.tolerant import read_reply
from turnstream.protocol.wire import JsonObject, encode, split, valid_json

Reply = TypeVar("Reply")

RETRY_FOR_S = 30
_FIRST_CONTACT_S = 2
_FIRST_TIMEOUT_S = 5
_LONGEST_TIMEOUT_S = 30
_SLASH_COMMAND_TIMEOUT_S = 90

_COMMAND_NAMES = {kind: name for name, kind in (ROOT_COMMANDS | SESSION_COMMANDS).items()}


class _NotDelivered(Exception):
    """No service can have got the request."""


class _NoReply(Exception):
    """A service may have got the request."""


class Requester:
    """Sends commands to the api service of one namespace."""

    def __init__(self, nc: Nats, subjects: Subjects, retry_for_s: float = RETRY_FOR_S) -> None:
        self.nc = nc
        self.subjects = subjects
        self.retry_for_s = retry_for_s
        self._service_seen = False
        self._reader: str | None = None

    def for_reader(self, name: str, *, service_exists: bool = False) -> "Requester":
        """A requester that waits out any outage, and logs that under `name`. A reader loses nothing by waiting."""
        patient = Requester(self.nc, self.subjects, math.inf)
        patient._reader, patient._service_seen = name, self._service_seen or service_exists
        return patient

    async def send(self, command: Command, reply: type[Reply], session_id: str | None = None) -> Reply:
        fields = await self.request(_COMMAND_NAMES[type(command)], _as_json(command), session_id)
        return read_reply(fields, reply)

    async def request(
        self,
        command: str,
        body: JsonObject,
        session_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> JsonObject:
        kind = _command_kind(command, session_id)
        body = valid_json(_as_json(body))
        if issubclass(kind, Write) and body.get("requestId") is None:
            body["requestId"] = uuid.uuid4().hex
        waits = body.get("wait") is True
        payload = encode(body)
        if len(payload) > max_body_bytes(self.nc):
            ref = await self._upload(payload, NEW_SESSION if command == "create" else session_id)
            payload = encode({"ref": ref, "wait": True} if waits else {"ref": ref})
        reply = await self._deliver(command, session_id, payload, _with_context(headers or {}), waits)
        return await self._download(reply["ref"], session_id) if reply.keys() == {"ref", "size"} else reply

    async def read_events(
        self, session_id: str, after: int = 0, through: int | None = None
    ) -> AsyncGenerator[JsonObject, None]:
        """The logged events past `after`, whole, up to `through` or else to the head as it is now."""
        while through is None or after < through:
            limit = MAX_PAGE if through is None else min(MAX_PAGE, through - after)
            page = await self.send(GetEvents(after=after, limit=limit), EventPage, session_id)
            if not page.events:
                return
            for event in page.events:
                yield await self.whole_event(event, session_id)
            after = page.events[-1]["seq"]
            through = page.head if through is None else through

    async def whole_event(self, event: JsonObject, session_id: str) -> JsonObject:
        """The whole event, fetched if this is its stub. `session_id` is the session being read, which may be a fork."""
        return await self._download(event["ref"], session_id) if is_stub(event) else event

    async def whole_page(self, events: list[JsonObject], session_id: str) -> list[JsonObject]:
        """A page with no stubs. To keep its size bounded, it ends with its first large event."""
        for at, event in enumerate(events):
            if is_stub(event):
                return [*events[:at], await self.whole_event(event, session_id)]
        return events

    def check_permitted(self, subject: str, earlier_error: Exception | None) -> None:
        """Raise if the server has denied this subject since `earlier_error`.

        NATS does not answer a denied request. It reports an error on the connection, and the request times out.
        """
        error = self.nc.last_error
        if error is not earlier_error and "permissions violation" in str(error) and f'"{subject.lower()}' in str(error):
            raise CommandError("forbidden", f"This NATS user may not use {subject}. Check its permissions.")

    def check_open(self) -> None:
        if self.nc.is_closed or self.nc.is_draining:
            raise CommandError("unavailable", "The connection to NATS is closed. Connect again.")

    async def _deliver(
        self, command: str, session_id: str | None, payload: bytes, headers: dict[str, str], waits: bool
    ) -> JsonObject:
        subject = self.subjects.api(command, session_id)
        # A slash command has no requestId, so a second delivery would run it a second time.
        repeatable = command != "execute_command"
        timeout_s = _FIRST_TIMEOUT_S if repeatable else _SLASH_COMMAND_TIMEOUT_S
        pause_s = 0.05
        started = failing_since = time.monotonic()
        outage = Outage(self._reader) if self._reader else None
        while True:
            sent = time.monotonic()
            try:
                reply: JsonObject = msgspec.json.decode(
                    (await self._attempt(subject, payload, headers, timeout_s)).data
                )
            except _NotDelivered as reason:
                failure = CommandError("unavailable", str(reason))
            except _NoReply:
                self._service_seen = True
                failure = CommandError(
                    "unavailable", f"No reply to {command}, which may still take effect. Check the api service."
                )
                if not repeatable:
                    raise failure from None
                timeout_s = min(2 * timeout_s, _LONGEST_TIMEOUT_S)
            else:
                self._service_seen = True
                if "error" not in reply:
                    if outage:
                        outage.ends()
                    return reply
                failure = CommandError(cast(ErrorCode, reply["error"]["code"]), reply["error"]["message"])
                if failure.code != "unavailable" or not repeatable:
                    raise failure
            now = time.monotonic()
            if waits and now - sent >= _FIRST_TIMEOUT_S and now - started < MAX_WAIT_S:
                failing_since = now  # No reply is due while a command waits, so the silence was not a failure.
            # A service that was there is probably restarting. One that never was is probably not started.
            if now - failing_since >= (self.retry_for_s if self._service_seen else _FIRST_CONTACT_S):
                raise failure
            if outage:
                outage.goes_on(failure.message)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)

    async def _attempt(self, subject: str, payload: bytes, headers: dict[str, str], timeout_s: float) -> Msg:
        self.check_open()
        # nats-py would buffer the request, which might then take effect long after its caller was told that it failed.
        if not self.nc.is_connected:
            raise _NotDelivered("The connection to NATS is lost. Check that the server runs.")
        earlier_error, reconnects = self.nc.last_error, self.nc.stats["reconnects"]
        reply = asyncio.create_task(self.nc.request(subject, payload, timeout_s, headers=headers or None))
        try:
            check_after_s = 0.1
            while not (await asyncio.wait([reply], timeout=check_after_s))[0]:
                self.check_open()
                self.check_permitted(subject, earlier_error)
                self.check_permitted(self.nc.new_inbox().rpartition(".")[0], None)
                if self.nc.stats["reconnects"] != reconnects:
                    raise _NoReply
                check_after_s = min(2 * check_after_s, 1)
            return reply.result()
        except nats.errors.NoRespondersError:
            raise _NotDelivered(
                f"No turnstream service answers in the namespace {self.subjects.namespace!r}. "
                "Start one with `turnstream serve`, or check the NATS URL and the namespace."
            ) from None
        except (nats.errors.Error, OSError):
            raise _NoReply from None
        finally:
            reply.cancel()

    async def _upload(self, payload: bytes, session_id: str | None) -> str | None:
        room_bytes = max_body_bytes(self.nc)
        chunk_bytes = (room_bytes - 256) * 3 // 4  # Base64, and the other fields of put_blob.
        limit_bytes = MAX_REQUEST_BYTES if session_id and chunk_bytes > 0 else room_bytes
        if len(payload) > limit_bytes:
            raise CommandError(
                "too_large", f"The request is {len(payload):,} bytes, and the limit is {limit_bytes:,}. Send less."
            )
        ref, offset = None, 0
        for chunk in split(payload, chunk_bytes):
            ref = (await self.send(PutBlob(data=chunk, ref=ref, offset=offset), Uploaded, session_id)).ref
            offset += len(chunk)
        return ref

    async def _download(self, ref: str, session_id: str | None) -> JsonObject:
        data = bytearray()
        while True:
            chunk = await self.send(GetBlob(ref=ref, offset=len(data)), BlobChunk, session_id)
            data += chunk.data
            if len(data) >= chunk.size or not chunk.data:
                return msgspec.json.decode(data, type=JsonObject)


def is_stub(event: JsonObject) -> bool:
    return "ref" in event and "size" in event


def check_session_id(session_id: object) -> None:
    if not (isinstance(session_id, str) and NAME.fullmatch(session_id)):
        raise CommandError("not_found", f"{session_id!r:.80} is not a session id. Use one that create or list gave.")


def _command_kind(command: str, session_id: str | None) -> type[Command]:
    if session_id is not None:
        check_session_id(session_id)
    known = ROOT_COMMANDS if session_id is None else SESSION_COMMANDS
    if command not in known:
        raise CommandError("unknown_command", f"There is no command {command[:80]!r}. Use one of: {', '.join(known)}.")
    return known[command]


def _as_json(body: Command | JsonObject) -> Any:
    try:
        return msgspec.to_builtins(body, enc_hook=_dumped)
    except (TypeError, RecursionError) as error:
        raise CommandError("invalid_request", f"The request is not JSON: {error}.") from None


def _dumped(value: Any) -> Any:
    """A history often holds the objects of a vendor's SDK, which are pydantic models."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return value.model_dump(mode="json", warnings=False)


def _with_context(given: Mapping[str, str]) -> dict[str, str]:
    """The headers, with those that say for whom the request is sent, and in which trace."""
    headers = {} if current_holder() == NOBODY else {HOLDER_HEADER: current_holder().as_header()}
    # A program that has not imported OpenTelemetry has no span, and should not pay for the import.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    headers.update(given)
    # Past max_payload, the server would close the connection for good.
    if len(encode(headers)) > HEADER_ROOM_BYTES // 2:
        raise CommandError("too_large", f"The headers exceed {HEADER_ROOM_BYTES // 2:,} bytes. Send fewer.")
    return headers
