"""Hearing of what makes caches untrue: a redaction, and a restore that replaces streams on a running server."""

from typing import get_args

from nats.aio.msg import Msg

from turnstream.bus.core import Bus
from turnstream.store.log.logs import Logs
from turnstream.store.names import Names, Shared

_ADVISORY = "$JS.EVENT.ADVISORY.STREAM"


def announce_restore(bus: Bus, names: Names) -> None:
    bus.publish(_restored(names))


def announce_redaction(bus: Bus, names: Names, session_id: str) -> None:
    """A cached log is checked before it is used, so this only gets the text out of every process's memory sooner."""
    bus.publish(_redacted(names), session_id.encode())


def _redacted(names: Names) -> str:
    return f"{names.namespace}.redacted"


def _restored(names: Names) -> str:
    return f"{names.namespace}.restored"


class RestoreWatch:
    def __init__(self, bus: Bus, names: Names, logs: Logs) -> None:
        self._bus, self._names, self._logs = bus, names, logs
        self._prefix = f"{names.namespace.upper()}_"
        self._shared = {names.feed_stream, *map(names.stream, get_args(Shared))}

    async def open(self) -> None:
        self._subscriptions = [
            await self._bus.subscribe(f"{_ADVISORY}.DELETED.*", self._on_deleted),
            await self._bus.subscribe(f"{_ADVISORY}.RESTORE_COMPLETE.*", self._on_stream_restored),
            await self._bus.subscribe(_restored(self._names), self._on_restored),
            await self._bus.subscribe(_redacted(self._names), self._on_redacted),
        ]

    async def close(self) -> None:
        for subscription in self._subscriptions:
            await self._bus.unsubscribe(subscription)

    async def _on_deleted(self, message: Msg) -> None:
        stream = message.subject.rpartition(".")[2]
        if stream in self._shared:
            self._bus.continuity.note_break()
        elif stream.startswith(f"{self._prefix}LOG_"):  # Every archive deletes one, so recheck only that session.
            self._logs.on_stream_deleted(self._names.generation_of(stream))

    async def _on_stream_restored(self, message: Msg) -> None:
        if message.subject.rpartition(".")[2].startswith(self._prefix):
            self._bus.continuity.note_break()

    async def _on_redacted(self, message: Msg) -> None:
        self._logs.forget(message.data.decode(errors="replace"))

    async def _on_restored(self, _: Msg) -> None:
        self._bus.continuity.note_break()
