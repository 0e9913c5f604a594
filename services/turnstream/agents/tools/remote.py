"""Tools that another process serves: remote tools, and those of a guest passed by value."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Unpack

import msgspec
from nats.aio.client import Client as Nats

from turnstream.agents.tools.common import GuardedTool, ToolOptions, ToolSettings
from turnstream.agents.tools.remote_call import Inbox, RemoteCall, no_responders
from turnstream.agents.tools.results import as_reply, plain_json
from turnstream.agents.tools.schemas import Schema
from turnstream.agents.tools.waiting_tools import WaitingTool
from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import GuestDefinition, GuestGone, Tool, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject, clip, parse_object
from turnstream.settings import SettingsError, repeated

GUEST_SILENCE_S = 4.0
"""A guest is gone after this long without an answer. It outlasts a reconnect, which takes clients about 2 s."""


class RemoteTool:
    """A tool that any NATS responder serves on `<namespace>.tools.<name>`. It takes the options of `@tool`.

    With `deferred`, nothing is called: the `wait_started` event is the request, and `resolve` the reply. Such a call
    waits for ever unless `timeout_s` is given.
    """

    def __init__(
        self,
        name: str,
        *,
        description: str,
        schema: JsonObject | None = None,
        deferred: bool = False,
        **options: Unpack[ToolOptions],
    ) -> None:
        settings = ToolSettings(name=name, description=description, **options)
        if not isinstance(deferred, bool):
            raise SettingsError(f"RemoteTool {name!r}", [("deferred", "Give true or false.")])
        self.deferred, self._wait_s = deferred, settings.timeout_s if "timeout_s" in options else None
        try:
            if not isinstance(schema, dict | None):
                raise ValueError("Give a JSON Schema, as a table")
            self.spec = settings.spec(plain_json({"type": "object", "properties": {}} if schema is None else schema))
            self._schema = Schema(self.spec.schema)
        except ValueError as error:
            raise SettingsError(f"RemoteTool {name!r}", [("schema", f"{error}.")]) from None

    def _connect(self, nc: Nats, subjects: Subjects) -> Tool:
        if self.deferred:
            return WaitingTool(self.spec, "result", timeout_s=self._wait_s)
        return ConnectedTool(self, nc, subjects)


class ConnectedTool(GuardedTool):
    """A `RemoteTool` with a connection to call it on."""

    def __init__(self, declared: RemoteTool, nc: Nats, subjects: Subjects) -> None:
        self.spec, self._schema = declared.spec, declared._schema
        self._nc, self._subject = nc, subjects.tool(declared.spec.name)

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        return as_reply(await RemoteCall(self._nc, self._subject, self.spec, ctx).run(args))


class _GuestTool(GuardedTool):
    """The guest checks its own arguments, in its own process."""

    def __init__(self, spec: ToolSpec, nc: Nats, guest_subject: str) -> None:
        self.spec, self._nc, self._guest_subject = spec, nc, guest_subject

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        call = RemoteCall(self._nc, f"{self._guest_subject}.{self.spec.name}", self.spec, ctx)
        return as_reply(await call.run(args, watchdog=self._watch))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(GUEST_SILENCE_S / 8)
            await _ask_guest(self._nc, self._guest_subject)


async def fetch_guest(
    nc: Nats, subjects: Subjects, session_id: str, token: str
) -> tuple[GuestDefinition, Mapping[str, Tool]]:
    """Ask a caller for the guest that it passed by value. Raises `GuestGone` if there is no usable answer."""
    subject = subjects.guest(session_id, token)
    answer = await _ask_guest(nc, subject)
    try:
        definition = msgspec.convert(parse_object(answer), GuestDefinition)
        for spec in definition.tools:
            ToolSettings(**{key: getattr(spec, key) for key in ToolSettings.model_fields})
        if name := repeated(spec.name for spec in definition.tools):
            raise ValueError(f"Two tools are named {name!r}.")
    except (TurnstreamError, msgspec.ValidationError, ValueError) as error:
        raise GuestGone(f"The guest's definition cannot be used: {clip(str(error), 500)}") from None
    return definition, {spec.name: _GuestTool(spec, nc, subject) for spec in definition.tools}


async def _ask_guest(nc: Nats, subject: str) -> bytes:
    interval_s = GUEST_SILENCE_S / 16
    async with Inbox(nc, subject) as inbox:
        # Rounds are counted instead of time, so that a stall or an outage of this worker is not blamed on the guest.
        rounds = 0
        while rounds < 16:
            if nc.is_connected or nc.is_closed:
                await nc.publish(subject, reply=inbox.reply_subject)
                rounds += 1
            else:
                rounds = 0
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    while no_responders(message := await inbox.next()):
                        pass
                    return message.data
    raise GuestGone("The caller that passed this run's guest no longer answers.")
