"""A session's folded log. Every writer does the same: fold, decide, append by compare-and-set, announce."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from nats.aio.msg import Msg

from turnstream.engine import work
from turnstream.engine.fold import apply
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import AnyLiveEvent
from turnstream.protocol.wire import JsonObject, encode
from turnstream.store.format import commits
from turnstream.store.format.commits import Commit, Known
from turnstream.store.jetstream.names import nonce, now_ms
from turnstream.store.jetstream.streams import PATIENCE_S
from turnstream.store.lifecycle import generations
from turnstream.store.log import snapshots
from turnstream.store.log.chain import Chain, Deleted
from turnstream.store.tables.feed import sendable
from turnstream.store.work.queues import due_header

if TYPE_CHECKING:
    from turnstream.store.store import Store

T = TypeVar("T")

MAX_RACES = 200
HEAD_CHECK_S = 3.0
"""How often a watcher reads the head, in case a writer died before announcing its commit."""
SNAPSHOT_AFTER_BYTES = 256 * 1024
MAX_KNOWN_BODIES = 20_000


def fold_records(state: State, records: list[JsonObject], until_seq: int | None = None) -> None:
    for fields in records:
        if record := commits.typed(fields):
            apply(state, record)
        if commits.is_event(fields):
            state.seq = fields["seq"]
            if state.seq == until_seq:
                return


class SessionLog:
    """`state` is the fold of the first `length` commits. It may be behind the log, but is never wrong, or changed."""

    def __init__(self, store: "Store", chain: Chain) -> None:
        self.store, self.chain, self.session_id = store, chain, chain.session_id
        self.state, self.length, self.hash = State(), 0, ""
        self.scratch: dict[str, Any] = {}  # A worker's caches, which last as long as this one.
        self.snapshot_bytes = self.bytes_since_snapshot = 0
        self._known: Known = {}
        self._lock = asyncio.Lock()
        self._stirred = asyncio.Event()
        self._heard = 0

    async def refresh(self) -> State:
        """Catch up with the log."""
        async with self._lock:
            await self.catch_up()
        self._check_not_deleted()
        return self.state

    async def commit(
        self, decide: Callable[[Step], T], *, holding: work.Due | None = None, patience_s: float = PATIENCE_S
    ) -> T:
        """Write what `decide` emits as one commit, and enqueue the work that this makes due.

        `decide` runs again whenever another writer gets in first, so it must do nothing but emit. The caller needs
        no work item for what it is `holding`.
        """
        async with self._lock:
            result, before = await self._commit(decide, patience_s)
            after = self.state
        if before is not after:
            waiting = work.unclaimed(before)
            for item in work.unclaimed(after):
                if item not in waiting and not (holding and item[:2] == holding[:2]):
                    await self.store.queues.add(self.session_id, item)
        return result

    async def _commit(self, decide: Callable[[Step], T], patience_s: float) -> tuple[T, State]:
        """The cached state is trusted when it leads to a write, which the server checks. Otherwise it is refreshed."""
        fresh = False
        for _ in range(MAX_RACES):
            self._check_not_deleted()
            before, step = self.state, Step(self.state, now_ms(), nonce())
            try:
                result = decide(step)
            except (CommandError, work.Superseded):
                if fresh:
                    raise
            else:
                if not step.records:
                    if fresh:
                        return result, before
                elif before.archived:
                    await generations.wake(self)
                elif await self._append(step, patience_s):
                    return result, before
            await self.catch_up()
            fresh = True
        raise CommandError("unavailable", "Too many writers are racing for this session. Send the request again.")

    async def _append(self, step: Step, patience_s: float) -> bool:
        commit, added = self.draft(step)
        if not await self.chain.append(commit, due_header(step.state), patience_s):
            return False
        self._known |= added
        self.took(commit, step)
        return True

    def draft(self, step: Step) -> tuple[Commit, Known]:
        """The step as the next commit."""
        records, number = msgspec.to_builtins(step.records), self.length + 1
        data, added = commits.pack(
            records,
            self._known,
            number=number,
            commit_id=step.nonce,
            prev=self.hash,
            seq=step.state.seq,
            time=step.now_ms,
        )
        commit = Commit(number, step.state.session_id, data)
        commit.seq, commit.announcements = step.state.seq, commits.announce(records)
        return commit, added

    def took(self, commit: Commit, step: Step) -> None:
        """Move past a commit of our own that is now stored, and announce it."""
        state = step.state
        self._move(commit, state, len(commit.data))
        store, bus = self.store, self.store.bus
        for event in commit.announcements or ():
            bus.publish(store.names.live(self.session_id, event.type), sendable(self.session_id, event, bus.max_bytes))
        bus.publish(store.names.head(self.session_id), b"%d" % commit.number)
        store.committed(self, commit)
        for observe in store.observers:
            observe(step)
        # The gap grows with the state, so that all snapshots together stay in proportion to the log.
        if self.bytes_since_snapshot > max(SNAPSHOT_AFTER_BYTES, self.snapshot_bytes) and not (
            state.run or state.deleted
        ):
            self.bytes_since_snapshot = 0
            store.background(self.save_snapshot())

    def announce_live(self, event: AnyLiveEvent) -> None:
        """Publish an event that is never logged. One too large for a message is dropped, as any may be."""
        if len(data := encode(event)) <= self.store.bus.max_bytes:
            self.store.bus.publish(self.store.names.live(self.session_id, event.type), data)

    async def save_snapshot(self) -> None:
        snapshot = snapshots.Snapshot(self.length, self.hash, self.state)
        self.snapshot_bytes, self.bytes_since_snapshot = await snapshots.save(self.store.blobs, snapshot), 0

    async def catch_up(self) -> None:
        """As `refresh`, for a caller that holds the lock or is alone."""
        if self.length:
            length = await self.chain.length()
        else:
            length, saved = await asyncio.gather(self.chain.length(), snapshots.load(self.store.blobs, self.session_id))
            if saved:
                snapshot, self.snapshot_bytes = saved
                self.state, self.length, self.hash = snapshot.state, snapshot.length, snapshot.hash
                length = length if length >= self.length else await self.chain.length()
        await self.fold_to(length)
        self.store.keep(self)

    async def fold_to(self, length: int) -> None:
        async for batch in self.chain.batches(self.length + 1, length):
            state = self.state.copy()
            for commit, whole in zip(batch, await self.chain.unpack(batch), strict=True):
                fold_records(state, whole.records)
                if state.at_boundary and not state.queued:
                    self._known = {}
                else:
                    self._known |= whole.known(commit.number)
            self._move(batch[-1], state, sum(len(commit.data) for commit in batch))

    async def at(self, seq: int) -> tuple[State, Commit]:
        """The state just after this event, and the commit that holds it. The event must be folded already."""
        number = await self.chain.find(seq, self.length)
        state, first = State(), 1
        if (saved := await snapshots.load(self.store.blobs, self.session_id)) and saved[0].length < number:
            state, first = saved[0].state, saved[0].length + 1
        async for batch in self.chain.batches(first, number):
            for whole in await self.chain.unpack(batch):
                fold_records(state, whole.records, seq)
        return state, (await self.chain.read([number]))[0]

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        async with self._lock:
            yield

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Hear of other processes' commits, for `change`."""
        subscription = await self.store.bus.subscribe(self.store.names.head(self.session_id), self._on_head)
        try:
            yield
        finally:
            await self.store.bus.unsubscribe(subscription)

    async def change(self) -> None:
        """Wait until the state may have changed, or `stir` is called."""
        if self._heard <= self.length:
            try:
                async with asyncio.timeout(HEAD_CHECK_S):
                    await self._stirred.wait()
                if self._heard <= self.length:
                    return
            except TimeoutError:
                pass
        self._heard = 0
        await self.refresh()

    def stir(self, _: object = None) -> None:
        self._stirred.set()
        self._stirred.clear()

    async def _on_head(self, message: Msg) -> None:
        if (number := int(message.data)) > self.length:
            self._heard = number
            self.stir()

    def _move(self, commit: Commit, state: State, size_bytes: int) -> None:
        self.state, self.length, self.hash = state, commit.number, commit.hash
        self.bytes_since_snapshot += size_bytes
        if (state.at_boundary and not state.queued) or len(self._known) > MAX_KNOWN_BODIES:
            self._known = {}
        self.stir()

    def _check_not_deleted(self) -> None:
        if tombstone := self.state.deleted:
            raise Deleted(tombstone)
