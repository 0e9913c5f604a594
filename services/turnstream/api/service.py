"""Takes requests off the bus, each in a task of its own, and sends their replies."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256
from typing import NamedTuple, get_args

import msgspec
import nats.errors
from nats.micro.request import Request
from nats.micro.service import Service

from turnstream.agents import Config
from turnstream.agents.definition.policy import info_of
from turnstream.api.commands.admission import holder_of, take_room
from turnstream.api.commands.handlers import Handlers
from turnstream.api.commands.in_flight import InFlight, Job
from turnstream.api.upkeep.forgetting import keep_forgetting
from turnstream.api.upkeep.retention import Retention
from turnstream.api.upkeep.sweep import Sweep
from turnstream.bus.streams import StoreFull
from turnstream.chores import start_chore
from turnstream.engine.validation import validate
from turnstream.pools import HOLDER_HEADER, Holder, on_behalf_of
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import STATUS, CommandError
from turnstream.protocol.replies import Created, ErrorDetail, ErrorReply
from turnstream.protocol.subjects import ERROR_CODE_HEADER, ERROR_HEADER, NAME
from turnstream.protocol.tools import TRACEPARENT
from turnstream.protocol.wire import clip, encode, parse_object
from turnstream.scheduling.claims import Claims
from turnstream.store import Store
from turnstream.store.backup import unfinished

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serve_api(store: Store, claims: Claims, config: Config, micro: Service) -> AsyncIterator[None]:
    for agent in config.agents.values():  # So that sessions can be made before their worker has ever run.
        with suppress(StoreFull):  # The service must start, so that sessions can be deleted.
            if not await store.catalog.agents.get(agent.name):
                await store.catalog.agents.swap(agent.name, info_of(config, agent), 0)
    if await unfinished.exists(store):
        logger.warning(unfinished.WARNING)
    api = _Api(store, claims)
    await micro.add_endpoint(name="service", subject=store.names.api("*"), handler=api.take)
    await micro.add_endpoint(name="session", subject=store.names.api("*", "*"), handler=api.take)
    chores = [start_chore(Sweep(store, config.storage.archive_after_s).run)]
    chores.append(start_chore(partial(keep_forgetting, store)))
    if after_s := config.storage.delete_after_s:
        chores.append(start_chore(Retention(store, api.handlers.projection, after_s).run))
    try:
        async with api.handlers.attendant.serving():
            yield
    finally:
        for chore in chores:
            chore.cancel()
        with suppress(nats.errors.Error):  # A closed connection takes no more requests either.
            await micro.stop()
        await api.in_flight.drain()
        await asyncio.wait(chores)
        await api.handlers.projection.close()


class _Received(NamedTuple):
    """`session_id` is empty for a command to the service. `upload` is the `ref` of a body that came in chunks."""

    session_id: str
    name: str
    command: cmd.Command
    size_bytes: int
    upload: str | None


class _Api:
    def __init__(self, store: Store, claims: Claims) -> None:
        self._store, self._bus, self._transfers = store, store.bus, store.transfers
        self._own_subjects = ("$", f"{store.names.namespace}.")
        self.handlers = Handlers(store, claims)
        self.in_flight = InFlight(self._refuse)

    async def take(self, request: Request) -> None:
        self.in_flight.start(self._bus.reply_subject(request), partial(self._answer, request))

    async def _answer(self, request: Request, job: Job) -> None:
        in_flight = self.in_flight
        try:
            session_id, name, command, size_bytes, upload = await self._read(request)
            if isinstance(command, cmd.Write) and command.request_id and in_flight.join(job, _key(request)):
                return
            sender = Holder.from_header((request.headers or {}).get(HOLDER_HEADER, ""))
            with on_behalf_of(await holder_of(self._store, session_id, command, sender)), in_flight.requests.take():
                take_room(self._store, session_id, name, command, size_bytes)
                if isinstance(command, cmd.Waitable) and command.wait:
                    in_flight.count_as_wait(job)
                reply = await self._carry_out(session_id, command, request, upload)
            self._send(in_flight.finish(job), reply)
        except CommandError as error:
            self._refuse(in_flight.finish(job), error)
        except Exception:
            logger.exception("A request failed.", extra={"subject": request.subject})
            self._refuse(in_flight.finish(job), CommandError("failed", "The api service failed. Its log says why."))
        finally:
            in_flight.finish(job)

    async def _read(self, request: Request) -> _Received:
        *session, name = request.subject.split(".")[2:]
        session_id = session[0] if session else ""
        known = cmd.SESSION_COMMANDS if session else cmd.ROOT_COMMANDS
        if name not in known:
            raise CommandError(
                "unknown_command", f"There is no command {name[:80]!r} here. Use one of: {', '.join(known)}."
            )
        body, ref = parse_object(data := request.data), None
        uploader = cmd.NEW_SESSION if name == "create" else session_id
        if uploader and name != "get_blob" and "ref" in body and body.keys() <= {"ref", "wait"}:
            if not (isinstance(ref := body.pop("ref"), str) and NAME.fullmatch(ref) and NAME.fullmatch(uploader)):
                raise CommandError("invalid_request", "`ref` must be what put_blob answered.")
            body = parse_object(data := await self._transfers.uploaded(uploader, ref)) | body
        try:
            command = msgspec.convert(body, known[name])
        except msgspec.ValidationError as error:
            raise CommandError("invalid_request", _explained(str(error), name, known[name])) from None
        validate(command)
        return _Received(session_id, name, command, len(data), ref)

    async def _carry_out(self, session_id: str, command: cmd.Command, request: Request, upload: str | None) -> bytes:
        traceparent = (request.headers or {}).get("traceparent", "")
        traced = traceparent if TRACEPARENT.fullmatch(traceparent) else None
        outcome = await self.handlers.handle(session_id, command, traced)
        if upload and not session_id and isinstance(outcome, Created):
            await self._transfers.give_to(outcome.session_id, upload)
        reply = encode(outcome)
        if len(reply) <= self._bus.max_bytes:
            return reply
        if not session_id:
            raise CommandError("too_large", "The reply does not fit in one message. Raise the server's max_payload.")
        self._store.room.take(len(reply), transfer=True)
        return encode(await self._transfers.offer(session_id, reply))

    def _refuse(self, callers: Iterable[str], error: CommandError) -> None:
        message = clip(error.message, 2_000)
        # A header is one line, and the message may quote the caller.
        line = f"{error.code}: {re.sub(r'[^ -~]', ' ', message[:200])}"
        headers = {ERROR_HEADER: line, ERROR_CODE_HEADER: str(STATUS[error.code])}
        self._send(callers, encode(ErrorReply(error=ErrorDetail(code=error.code, message=message))), headers)

    def _send(self, callers: Iterable[str], data: bytes, headers: dict[str, str] | None = None) -> None:
        # Through the store's outbox, so that a reply follows the events that it reports.
        # The requester chooses this subject, and must not get to publish with the service's rights.
        for reply_to in callers:
            if reply_to and not reply_to.startswith(self._own_subjects):
                self._bus.publish(reply_to, data, headers=headers)


def _key(request: Request) -> bytes:
    """The same for every copy of a request."""
    return sha256(b"%s %s" % (request.subject.encode(), request.data)).digest()


def _explained(error: str, name: str, kind: type[cmd.Command]) -> str:
    """A validation error, with the values that the field takes, or else the fields that the command takes."""
    shapes = {"`$.month`": "YYYY-MM", "`$.path`": "a path that begins with /"}
    pattern = shapes.get(error.rpartition(" ")[2], "1 to 64 letters, digits, hyphens and underscores")
    cause = clip(re.sub(r"`str` matching regex '.*'", pattern, error), 300)
    for field in msgspec.structs.fields(kind):
        if error.endswith(f"`$.{field.encode_name}`") and (choices := _literals(field.type)):
            return f"{cause}. Use one of: {', '.join(choices)}."
    return f"{cause}. `{name}` takes {', '.join(kind.__struct_encode_fields__) or 'no fields'}."


def _literals(hint: object) -> list[str]:
    return [hint] if isinstance(hint, str) else [value for inner in get_args(hint) for value in _literals(inner)]
