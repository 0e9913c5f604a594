"""Making a backup while the services run. It takes no lock, so only the order of copying keeps the parts consistent.

- The readers' positions come first, then the feed, then each log. So no reader is ahead of the copied feed, and the
  feed is ahead of no copied log. A restore puts on the feed what the logs have beyond it.
- The sessions are listed before the tables are copied, so the tables know each of them.
- A log is read before its files, whose blobs are older than the commits that name them, and never change.
- A parent is read before its children. So a child has all that its parent has sent it, and the parent can look up
  whatever the child has done since. A child that is made meanwhile is copied only if its parent's copy has it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from tempfile import SpooledTemporaryFile
from typing import IO, get_args

import msgspec

from turnstream.bus.readers import Readers
from turnstream.bus.retry import RETRY_FOR_S, RetryDeadline
from turnstream.bus.server import may_cross_a_leaf_link
from turnstream.bus.streams import PIPELINE, Stored
from turnstream.engine.file_map import Content
from turnstream.protocol.errors import CommandError
from turnstream.protocol.formats import FORMAT
from turnstream.protocol.limits import MAX_CHILD_DEPTH
from turnstream.store.backup import file, unfinished
from turnstream.store.format.audit import BrokenChain, Verifier
from turnstream.store.format.due_header import due_header
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle import rebuild
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.chain import head_seq
from turnstream.store.log.errors import Deleted, NotFound, NotYetFound, Rewritten
from turnstream.store.log.session_log import SessionLog
from turnstream.store.names import Shared
from turnstream.store.tables.catalog import Cursor

logger = logging.getLogger(__name__)

NOT_COPIED = (
    "blobs.",
    "transfers.",
    "reminders.",
    "line.",
    "catalog.session.",
    "catalog.cursor.",
    "catalog.key.",
    "catalog.outcome.",
    "catalog.spend.",
    "catalog.waiting.",  # Release 0.2 writes these.
    "registry.mark.",
    "registry.staged.",
    "catalog.stored.",
)
"""Subjects that are short-lived, or that a restore makes again from the logs. Work queues are left out too.

Everything else in a shared stream is copied as it is, so a new stream or table is in a backup unless it is named here.
"""
_SESSIONS_AT_ONCE = 16


async def back_up(store: StoreParts, output: IO[bytes], progress: Callable[[int], None]) -> file.Counts:
    with store.bus.continuity.unbroken():  # Or the file could have parts from before and after a restore.
        if await unfinished.exists(store):  # The file would seem whole, and might replace the one that is.
            raise CommandError("conflict", f"Nothing was backed up. {unfinished.WARNING}")
        return await _Backup(store, output, progress).run()


class _Backup:
    def __init__(self, store: StoreParts, output: IO[bytes], progress: Callable[[int], None]) -> None:
        self._store, self._writer, self._progress = store, file.Writer(output), progress
        self._prefix, self._write = f"{store.names.namespace}.", self._writer.write
        self._feed_end = 0
        self._begun: set[str] = set()

    async def run(self) -> file.Counts:
        store = self._store
        self._write(file.Header(FORMAT, store.names.namespace, store.clock()))
        await self._copy_feed()
        for tombstone in await store.pending_deletes.all():
            self._begun.add(tombstone.session_id)
            self._write(file.Tombstone(tombstone))
        listed = await rebuild.all_sessions(store)
        for shared in get_args(Shared):
            await self._copy_table(shared)
        # A child is left to its parent. Further rounds are for those whose parent turned out to be deleted or damaged.
        for rounds_left in reversed(range(MAX_CHILD_DEPTH + 2)):
            not_begun = listed - self._begun
            waiting, parents = iter(sorted(not_begun)), not_begun if rounds_left else set()
            async with asyncio.TaskGroup() as group:
                for _ in range(_SESSIONS_AT_ONCE):
                    group.create_task(self._copy_each(waiting, parents))
        self._writer.finish()
        return self._writer.counts

    async def _copy_feed(self) -> None:
        streams, stream = self._store.streams, self._store.names.feed_stream
        positions = sorted(await Readers(streams, stream).positions(), key=lambda position: -position.seq)
        self._feed_end = await streams.last_seq(stream)
        self._write(file.Feed((await streams.config(stream))["max_age"] / 1e9))
        async for message in self._messages(stream, self._feed_end):
            while positions and positions[-1].seq < message.seq:
                self._write(file.FeedConsumer(positions.pop().config))
            self._write_message(message)
        while positions:
            self._write(file.FeedConsumer(positions.pop().config))

    async def _copy_table(self, shared: Shared) -> None:
        streams, stream = self._store.streams, self._store.names.stream(shared)
        if f"{shared}." in NOT_COPIED or (await streams.config(stream))["retention"] == "workqueue":
            return
        unseen = set(filter(self._is_copied, await streams.subjects(stream, f"{self._prefix}>")))
        if not unseen:
            return
        self._write(file.Stream(shared))
        async for message in self._messages(stream, await streams.last_seq(stream)):
            if self._is_copied(message.subject):
                unseen.discard(message.subject)
                self._write_message(message)
        for subject in unseen:  # An entry that was replaced meanwhile has moved past the end.
            if replaced := await streams.last(stream, subject):
                self._write_message(replaced)

    def _is_copied(self, subject: str) -> bool:
        return not subject.removeprefix(self._prefix).startswith(NOT_COPIED)

    async def _messages(self, stream: str, end: int) -> AsyncIterator[Stored]:
        """Like `Streams.scan`, with the reads pipelined."""
        streams, seq = self._store.streams, 1
        if may_cross_a_leaf_link(streams.bus):  # An earlier release stored events whose base64 would cut the link.
            async with aclosing(streams.skim(stream, 0)) as batches:
                async for batch in batches:
                    for message in batch:
                        if message.seq > end:
                            return
                        yield message
                    seq = batch[-1].seq + 1
        while (first := await streams.next(stream, f"{self._prefix}>", seq)) and first.seq <= end:
            seq = min(first.seq + PIPELINE, end + 1)
            for message in (first, *await streams.at(stream, range(first.seq + 1, seq))):
                yield message

    def _write_message(self, message: Stored) -> None:
        fields = [line.partition(":") for line in message.raw_headers.decode().split("\r\n")[1:] if line]
        headers = {name: value.strip() for name, _, value in fields if not name.startswith("Nats-")}
        self._write(file.Message(message.subject.removeprefix(self._prefix), message.data, headers))

    async def _copy_each(self, session_ids: Iterator[str], leave_to: set[str]) -> None:
        for session_id in session_ids:
            await self._copy_session(session_id, leave_to)

    async def _copy_session(self, session_id: str, leave_to: set[str]) -> None:
        """Copy the session and its children, unless its parent is among `leave_to`."""
        deadline, log = RetryDeadline(2 * RETRY_FOR_S), self._store.logs.new(session_id)
        while session_id not in self._begun:
            with SpooledTemporaryFile(file.SPOOL_BYTES) as spool:
                try:
                    found = await self._read_session(log, spool, leave_to)
                except (NotYetFound, Rewritten) as cause:
                    await deadline.pause(cause)
                    continue
                if not found or session_id in self._begun:
                    return
                self._begun.add(session_id)
                for child_id in log.state.child_ids:
                    await self._copy_session(child_id, set())
                self._write(found)
                spool.seek(0)
                for _ in range(found.commits if isinstance(found, file.Session) else 0):
                    self._write(file.StoredCommit(msgspec.Raw(spool.readline()[:-1])))
                self._progress(self._writer.counts.sessions)

    async def _read_session(
        self, log: SessionLog, spool: IO[bytes], leave_to: set[str]
    ) -> file.Session | file.Tombstone | None:
        """The log up to its head of this moment. The chain follows it through any archive or wake."""
        fed, verifier = await self._fed_until(log.session_id), Verifier()
        count, fed_commits, rewrites, damaged = 0, 0, 0, False
        try:
            try:
                if (await log.refresh()).sealed:  # A restore would take it for archived, and lose sight of its work.
                    await log.apply_due()
                length = log.length
            except Damaged:
                length, damaged = await log.chain.length_despite_damage(), True
            rewrites = log.chain.rewrites
            if log.state.spawned_by and log.state.spawned_by.session_id in leave_to:
                return None
            async for commit in log.chain.one_by_one(length):
                verifier.add(commit.data)
                spool.write(commit.data + b"\n")
                count, fed_commits = commit.number, commit.number if commit.seq <= fed else fed_commits
        except NotFound:
            return None  # A child that is yet to be made. Its parent's copy still owes that.
        except Deleted as deleted:
            return file.Tombstone(deleted.tombstone)
        except BrokenChain:
            count, damaged = max(0, count - 1), True  # The commit before the break may be the one that was edited.
        except Damaged:
            damaged = True
        if not all([await self._copy_content(log.session_id, content) for content in verifier.contents]):
            try:
                await log.chain.locate()
            except Deleted as deleted:  # A restore erases the pieces that were copied.
                return file.Tombstone(deleted.tombstone)
            log.chain.check_not_rewritten(rewrites)
            logger.warning("A file is damaged, and is so in the backup too.", extra={"session_id": log.session_id})
        due = None if log.state.archived or damaged else due_header(log.state)
        cursor = Cursor(commit=min(fed_commits, count), seq=fed)
        return file.Session(log.session_id, count, cursor, due, damaged, has_children=bool(log.state.child_ids))

    async def _copy_content(self, session_id: str, content: Content) -> bool:
        """False if a piece is missing."""
        contents, index, size = self._store.contents, 0, 0
        while size < content.size and (piece := await contents.piece(session_id, content.blob, index)):
            self._write(file.Message(contents.in_namespace(session_id, content.blob, index), piece, {}))
            index, size = index + 1, size + len(piece)
        return size == content.size

    async def _fed_until(self, session_id: str) -> int:
        """The last of the session's events that had reached the feed when the feed was copied."""
        store, fed = self._store, 0
        with suppress(Damaged):
            fed = cursor.value.seq if (cursor := await store.catalog.cursors.get(session_id)) else 0
        later = await store.streams.next(store.names.feed_stream, store.names.feed(session_id), self._feed_end + 1)
        return min(fed, head_seq(later) - 1) if later else fed
