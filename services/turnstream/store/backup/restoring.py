"""Filling an empty namespace from a backup.

Services may be running, and take each session up as soon as the catalog has it. So the feed and the tables are written
first, and a child before its parent, which would otherwise find it missing.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import IO, Any, get_args

from turnstream.bus.core import NoAnswer
from turnstream.bus.readers import Readers
from turnstream.bus.streams import PIPELINE, StreamStat
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.wire import JsonObject, encode
from turnstream.store.backup import file, unfinished
from turnstream.store.format.audit import Verifier
from turnstream.store.lifecycle import delete, generations, rebuild
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.restores import announce_restore
from turnstream.store.names import Generation, Shared, nonce
from turnstream.store.tables.catalog import LogLocation
from turnstream.store.tables.segments import SegmentWriter

_SESSIONS_AT_ONCE = 16
_BURST_BYTES = 2**20


async def restore(
    store: StoreParts, source: IO[bytes], progress: Callable[[int], None], *, replace: bool = False
) -> file.Counts:
    """The file is read twice, so that nothing changes unless all of it is sound."""
    counts = await check(source, store.bus.max_bytes)
    source.seek(0)
    if not replace and not await _is_empty(store):
        raise CommandError(
            "conflict",
            f"The namespace {store.names.namespace} is not empty, so nothing was restored. "
            "Restore into another namespace, or pass --replace to erase this one first.",
        )
    try:
        async with unfinished.until_done(store):
            if replace:
                await _empty(store)
            await _Restore(store, progress).run(file.read(source))
    except (CommandError, NoAnswer) as cause:
        raise CommandError(
            "unavailable", f"The restore stopped part of the way. {cause} Then restore again, with --replace."
        ) from cause
    announce_restore(store.bus, store.names)
    return counts


async def check(source: IO[bytes], max_bytes: int | None = None) -> file.Counts:
    """Read the whole file, and raise unless it can be restored on a server that takes messages of `max_bytes`."""
    counts = file.Counts()
    for number, line in enumerate(file.read(source)):
        counts.add(line)
        if isinstance(line, file.Stream) and line.name not in get_args(Shared):
            raise file.BadBackup(f"The backup has a stream, {line.name}, that this version lacks. Upgrade turnstream.")
        if isinstance(line, file.Message) and max_bytes and len(line.data) > max_bytes:
            raise CommandError(
                "too_large",
                f"The backup has a message of {len(line.data):,} bytes, which this NATS server would refuse. "
                "Raise its max_payload to that of the server that was backed up.",
            )
        if not number % 1_000:
            await asyncio.sleep(0)  # The connection's pings, and Ctrl-C, need the event loop.
    return counts


async def _is_empty(store: StoreParts) -> bool:
    """Services may have been started on it, so registered agents do not count."""
    names, streams = store.names, store.streams
    for stream in (names.feed_stream, names.stream("catalog"), names.stream("blobs")):
        if await streams.next(stream, f"{names.namespace}.>", 1):
            return False
    return not await streams.stats(names.log("*"), whole=True)


async def _empty(store: StoreParts) -> None:
    """The catalog goes first, so that running services find no session. One that they were just making goes last."""
    names, streams = store.names, store.streams
    await streams.drop(names.stream("catalog"))
    await _drop_logs(store)
    for stream in (names.feed_stream, *map(names.stream, get_args(Shared))):
        await streams.drop(stream)
    await _drop_logs(store)
    for tombstone in await store.pending_deletes.all():
        await store.pending_deletes.remove(tombstone.session_id)
    await store.create_missing_streams()


async def _drop_logs(store: StoreParts) -> None:
    for stat in await store.streams.stats(store.names.log("*"), whole=True):
        await store.streams.drop(stat.name)


class _Restore:
    def __init__(self, store: StoreParts, progress: Callable[[int], None]) -> None:
        self._store, self._progress = store, progress
        self._burst: list[file.Message] = []
        self._burst_bytes = self._last_seq = self._restored = 0
        self._sessions: list[tuple[file.Session, IO[bytes]]] = []
        self._spools = ExitStack()

    async def run(self, lines: Iterator[file.Line]) -> None:
        store, old_prefix = self._store, ""
        with self._spools:
            for line in lines:
                is_full = len(self._burst) >= PIPELINE or self._burst_bytes > _BURST_BYTES
                if is_full or not isinstance(line, file.Message):
                    await self._send_burst()
                match line:
                    case file.Header():
                        old_prefix = f"{line.namespace}."
                    case file.Feed():
                        await store.streams.set_max_age(store.names.feed_stream, line.max_age_s)
                        self._last_seq = await store.streams.last_seq(store.names.feed_stream)
                    case file.Message():
                        self._burst.append(line)
                        self._burst_bytes += len(line.data)
                    case file.FeedConsumer():
                        config = self._with_our_subjects(line.config, old_prefix)
                        await Readers(store.streams, store.names.feed_stream).add_after(self._last_seq, config)
                    case file.Session():
                        await self._add_session(line, islice(lines, line.commits))
                    case file.Tombstone():
                        await self._write_tombstone(line.event)
            await self._send_burst()
            await self._write_sessions()

    async def _send_burst(self) -> None:
        """A message that fails ends the restore, since sending it again would put it after those that followed it."""
        streams, namespace = self._store.streams, self._store.names.namespace
        sent = [streams.send(f"{namespace}.{one.subject}", one.data, one.headers or None) for one in self._burst]
        for answer in await asyncio.gather(*sent, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise NoAnswer(f"JetStream did not answer ({answer}). Check the NATS server.")
            self._last_seq = streams.acknowledged(answer)
        self._burst, self._burst_bytes = [], 0

    def _with_our_subjects(self, config: JsonObject, old_prefix: str) -> JsonObject:
        def moved(subjects: Any) -> Any:
            if isinstance(subjects, list):
                return list(map(moved, subjects))
            is_of_namespace = subjects.startswith(old_prefix)
            return f"{self._store.names.namespace}.{subjects.removeprefix(old_prefix)}" if is_of_namespace else subjects

        return config | {key: moved(config[key]) for key in ("filter_subject", "filter_subjects") if config.get(key)}

    async def _write_tombstone(self, event: SessionDeleted) -> None:
        await self._store.blobs.put(event.session_id, delete.TOMBSTONE, "1", encode(event))
        await rebuild.restore(self._store, event.session_id, [], [])

    async def _add_session(self, session: file.Session, commits: Iterator[file.Line]) -> None:
        if session.has_children or len(self._sessions) >= _SESSIONS_AT_ONCE:
            await self._write_sessions()
        spool = self._spools.enter_context(SpooledTemporaryFile(file.SPOOL_BYTES))  # noqa: SIM115
        for line in commits:
            assert isinstance(line, file.StoredCommit)
            spool.write(bytes(line.commit) + b"\n")
        spool.seek(0)
        self._sessions.append((session, spool))

    async def _write_sessions(self) -> None:
        writes = (self._write_session(*waiting) for waiting in self._sessions)
        if error := next(filter(None, await asyncio.gather(*writes, return_exceptions=True)), None):
            raise error
        self._restored += len(self._sessions)
        self._sessions = []
        self._spools.close()
        self._progress(self._restored)

    async def _write_session(self, session: file.Session, spool: IO[bytes]) -> None:
        """All commits go to segments, but for a live session's last. That begins a stream with a name of its own."""
        store, verifier, writer = self._store, Verifier(), SegmentWriter(self._store.blobs, session.id)
        generation, streams, head = Generation(session.id, 1, nonce(12)), [], 0
        await store.catalog.cursors.put(session.id, session.fed)
        for data in spool:
            commit = verifier.add(data[:-1])
            head = commit.seq
            if commit.number < session.commits or session.due is None:
                await writer.add([commit])
        segments = await writer.finish()
        if session.damaged:  # It names a stream that does not exist, so that it is still seen to be damaged.
            location = LogLocation(v=1, generation=1, token=generation.token, segments=segments)
            return await store.catalog.locations.put(session.id, location)
        if session.due is not None:
            await generations.put_back(store, generation, commit, session.due)
            streams = [StreamStat(store.names.log_stream(generation), 1, store.clock())]
        if not await rebuild.restore(store, session.id, streams, segments):
            raise CommandError("failed", f"The session {session.id} cannot be read back. Check the NATS server.")
        if session.fed.seq < head:
            await store.queues.add_fanout(session.id)
        return None
