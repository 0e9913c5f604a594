"""A session's folded log. Every writer does the same: fold, decide, append by compare-and-set, announce."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import NamedTuple, TypeVar

import msgspec
from nats.aio.msg import Msg

from turnstream.bus.continuity import Interrupted
from turnstream.bus.retry import RETRY_FOR_S
from turnstream.clock import Clock
from turnstream.engine import loop
from turnstream.engine.commands.decisions import check_point
from turnstream.engine.fold import apply
from turnstream.engine.prompt.request import RequestCache
from turnstream.engine.run import work
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import AnyLiveEvent, Redacted
from turnstream.protocol.wire import JsonObject, encode
from turnstream.secrecy import SECRETS
from turnstream.store.format import commits
from turnstream.store.format.commits import Commit, Known
from turnstream.store.format.due_header import due_header
from turnstream.store.format.versions import Damaged, Unreadable, reading
from turnstream.store.log import snapshots
from turnstream.store.log.chain import Chain
from turnstream.store.log.errors import BrokenLink, Deleted, Missing, Restored, Rewritten
from turnstream.store.names import nonce, salt
from turnstream.store.tables.feed import sendable
from turnstream.store.tables.tables import Tables

logger = logging.getLogger(__name__)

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


class LogHooks(NamedTuple):
    """What the layers above do for a log."""

    wake: Callable[["SessionLog"], Awaitable[None]]
    """Give an archived session a stream again. It is called with the log's lock held."""
    heal: Callable[[Chain], Awaitable[None]]
    """Correct the catalog, if what it names is missing and the log can be found elsewhere."""
    on_commit: Callable[["SessionLog", Commit, Step], None]
    enqueue: Callable[[str, work.Due], Awaitable[None]]


class SessionLog:
    """`state` is the fold of the first `length` commits. It may be behind the store, and is replaced, never changed."""

    def __init__(
        self, chain: Chain, tables: Tables, clock: Clock, hooks: LogHooks, keep: Callable[["SessionLog"], None]
    ) -> None:
        self.chain, self.session_id, self.clock = chain, chain.session_id, clock
        self._bus, self._names, self._blobs = tables.bus, tables.names, tables.blobs
        self._tables, self._hooks, self._keep = tables, hooks, keep
        self._lock = asyncio.Lock()
        self._notified = asyncio.Event()
        self._seen_in = chain.epoch
        self._searched_at = 0  # The catalog's revision when the log was last looked for elsewhere.
        self.resets = 0
        """How often the store has turned out to hold another history than the one that was folded."""
        self._clear()

    def _clear(self) -> None:
        self.state, self.length, self.hash = State(), 0, ""
        self.request_cache = RequestCache()  # Here, so that it is dropped from memory together with the state.
        self.snapshot_bytes = self.bytes_since_snapshot = self._snapshot_declined_at = 0
        self._known: Known = {}
        self._announced_length = 0

    @property
    def needs_recheck(self) -> bool:
        """Whether a restore may have come since the last folded commit was seen in the store."""
        return self._seen_in != self.chain.epoch

    @property
    def may_be_behind(self) -> bool:
        """Whether there is a reason to read the log again."""
        return self._announced_length > self.length or self.needs_recheck

    def check_not_reset(self, resets: int) -> None:
        """For a task that has acted on this log for a while. `resets` is what it was when the task began."""
        if resets != self.resets:
            raise Restored(self.session_id)

    async def refresh(self) -> State:
        """Catch up with the log."""
        async with self._lock:
            await self.catch_up()
        self._check_not_deleted()
        return self.state

    async def commit(
        self, decide: Callable[[Step], T], *, holding: work.Due | None = None, retry_for_s: float = RETRY_FOR_S
    ) -> T:
        """Write what `decide` emits and whatever has fallen due as one commit, and enqueue the work that follows.

        `decide` runs again whenever another writer gets in first, so it must do nothing but emit. No work item is
        made for the lane that the caller is `holding`.
        """
        async with self._lock:
            result, before = await self._commit(decide, retry_for_s)
            after = self.state
        if before is not after:
            for item in work.unclaimed(after):
                if not (holding and item[:2] == holding[:2]) and item not in work.unclaimed(before):
                    await self._hooks.enqueue(self.session_id, item)
        return result

    async def apply_due(self) -> None:
        """Write what has fallen due, if anything has."""
        await self.commit(lambda step: None)

    def step(self, state: State) -> Step:
        return Step(state, self.clock(), nonce())

    async def _commit(self, decide: Callable[[Step], T], retry_for_s: float) -> tuple[T, State]:
        """Returns the decision's result, and the state before it.

        The cached state may be stale. The server refuses a write from such a state, but sees nothing of a decision that
        raises or writes nothing, so those are made again after catching up.
        """
        fresh, refused = False, list[tuple[Commit, Step, T, State]]()
        # A restore may have emptied the log while this waited for the lock.
        if not self.length or (self.needs_recheck and (self.state.archived or self.state.deleted)):
            await self.catch_up()
        for _ in range(MAX_RACES):
            self._check_not_deleted()
            if self.state.sealed:  # Nothing is due in such a state, so no decision may be made from it.
                await self._wake()
                await self.catch_up()
                continue
            before, step = self.state, self.step(self.state)
            try:
                result = loop.decide_and_apply_due(step, decide)
            except (CommandError, work.Superseded):
                if fresh:
                    raise
            else:
                if not step.records:
                    if fresh:
                        return result, before
                elif before.archived:
                    await self._wake()
                else:
                    commit, added = self.encode_commit(step)
                    if await self._append(commit, added, step, retry_for_s):
                        return result, before
                    refused.append((commit, step, result, before))
            await self.catch_up()
            # While a cluster changes its leader, one server may store a write and another refuse it.
            for commit, step, result, before in refused:
                if await self.chain.has(commit.number, commit.hash, self.length):
                    self._announce(commit, step)
                    return result, before
            refused = [attempt for attempt in refused if attempt[0].number > self.length]
            fresh = True
        raise CommandError("unavailable", "Too many writers are racing for this session. Send the request again.")

    async def _wake(self) -> None:
        with suppress(Interrupted, Rewritten), self._bus.continuity.unbroken():
            if not self.needs_recheck:
                await self._hooks.wake(self)

    async def _append(self, commit: Commit, added: Known, step: Step, retry_for_s: float) -> bool:
        epoch = self.chain.epoch
        if not await self.chain.append(commit, due_header(step.state), self.hash, self._seen_in, retry_for_s):
            return False
        self._known |= added
        self._seen_in = epoch
        self.on_committed(commit, step)
        return True

    def encode_commit(self, step: Step) -> tuple[Commit, Known]:
        """The step as the next commit. This is the door into the log, so secrets are taken out of the step here."""
        commit, added = self._pack(step)
        if SECRETS.may_be_in(commit.data):
            step.rewrite(SECRETS.remove)
            return self._pack(step)
        return commit, added

    def _pack(self, step: Step) -> tuple[Commit, Known]:
        records, number = msgspec.to_builtins(step.records), self.length + 1
        data, added = commits.pack(
            records,
            self._known,
            version=step.format,
            number=number,
            commit_id=step.nonce,
            salt=salt(),
            prev=self.hash,
            seq=step.state.seq,
            time=step.now_ms,
        )
        commit = Commit(number, step.state.session_id, data)
        commit.seq, commit.announcements = step.state.seq, commits.announce(records)
        return commit, added

    def on_committed(self, commit: Commit, step: Step) -> None:
        """Take in a commit that this process has just stored, and announce it."""
        self._move(commit, step.state, len(commit.data))
        self._announce(commit, step)

    def _announce(self, commit: Commit, step: Step) -> None:
        bus, names, max_bytes = self._bus, self._names, self._bus.max_bytes
        for event in commit.announcements or ():
            bus.publish(names.live(self.session_id, event.type), sendable(self.session_id, event, max_bytes))
        bus.publish(names.head(self.session_id), b"%d" % commit.number)
        self._keep(self)
        self._hooks.on_commit(self, commit, step)

    def announce_live(self, event: AnyLiveEvent) -> None:
        """Publish an event that is never logged. Subscribers may miss any of these, so one too large is dropped."""
        if SECRETS.may_be_in(data := encode(event)):
            data = encode(SECRETS.remove(event))
        if len(data) <= self._bus.max_bytes:
            self._bus.publish(self._names.live(self.session_id, event.type), data)

    @property
    def wants_snapshot(self) -> bool:
        # The gap grows with the state, so that all snapshots together stay in proportion to the log.
        gap_bytes = max(SNAPSHOT_AFTER_BYTES, self.snapshot_bytes, 2 * self._snapshot_declined_at)
        return self.bytes_since_snapshot > gap_bytes and not (self.state.run or self.state.deleted)

    async def save_snapshot(self) -> None:
        gap_bytes, self.bytes_since_snapshot = self.bytes_since_snapshot, 0
        snapshot = snapshots.Snapshot(self.length, self.hash, self.state)
        if size := await snapshots.save(self._blobs, snapshot, self.snapshot_bytes + gap_bytes):
            self.snapshot_bytes, self._snapshot_declined_at = size, 0
        else:
            self.bytes_since_snapshot = self._snapshot_declined_at = gap_bytes

    async def catch_up(self) -> None:
        """As `refresh`, for a caller that holds the lock or is alone."""
        try:
            try:
                await self._catch_up()
            except Damaged as damage:
                if isinstance(damage, Missing) and self._searched_at != self.chain.revision:
                    self._searched_at = self.chain.revision
                    await self._hooks.heal(self.chain)
                self.chain.begin_epoch()  # A restore looks the same from a cache, so look again without it.
                await self._catch_up()
        except Unreadable:
            self.chain.begin_epoch()  # So that no write takes the part that was folded for the whole.
            self._keep(self)
            raise
        self._keep(self)

    async def _catch_up(self) -> None:
        try:
            await self._fold_on()
        except Rewritten:
            await self._fold_anew()

    async def _fold_anew(self) -> None:
        """After a redaction. The history is the same, so running tasks keep their state until this one is whole."""
        for attempt in range(MAX_RACES):
            twin = SessionLog(self.chain, self._tables, self.clock, self._hooks, lambda _: None)
            with suppress(Rewritten):
                await twin._fold_on(from_snapshot=not attempt)
                break
        else:
            raise Rewritten(self.session_id)
        self._clear()
        self.state, self.length, self.hash, self._known = twin.state, twin.length, twin.hash, twin._known
        self.snapshot_bytes, self.bytes_since_snapshot = twin.snapshot_bytes, twin.bytes_since_snapshot
        self._seen_in = twin._seen_in
        self.notify()

    async def _fold_on(self, *, from_snapshot: bool = True) -> None:
        chain, epoch = self.chain, self.chain.epoch
        if self.length:
            length = await chain.length()
            # Further commits prove by their `prev` that they follow ours, and a deposed leader may answer with too few.
            must_check = (
                self.needs_recheck or length == self.length or (length < self.length and not self._bus.clustered)
            )
            if must_check and not await chain.has(self.length, self.hash, length):
                self._start_over()
                epoch = chain.epoch
        if not self.length:
            length, saved = await asyncio.gather(chain.length(), snapshots.load(self._blobs, self.session_id))
            saved = saved if from_snapshot else None
            if saved and saved[0].length > length:
                length = await chain.length()
            if saved and await self._matches_log(saved[0], length):
                snapshot, self.snapshot_bytes = saved
                self.state, self.length, self.hash = snapshot.state, snapshot.length, snapshot.hash
        await self.fold_to(length)
        self._seen_in = epoch

    def _start_over(self) -> None:
        logger.warning(
            "The log is not the one that was cached, as after a restore.", extra={"session_id": self.session_id}
        )
        self._clear()
        self.chain.begin_epoch()
        self.resets += 1
        self.notify()

    async def _matches_log(self, snapshot: snapshots.Snapshot, length: int) -> bool:
        """Whether the snapshot is of this log. It may have been saved from a history that a restore has undone."""
        return await self.chain.has(snapshot.length, snapshot.hash, length)

    async def fold_to(self, length: int) -> None:
        goes_on = self.length > 0
        async for batch in self.chain.batches(self.length + 1, length):
            state, known, prev = self.state.copy(), self._known.copy(), self.hash
            for commit, whole in zip(batch, await self.chain.unpack(batch), strict=True):
                if whole.prev != prev:
                    raise BrokenLink(self.session_id, commit.number)
                with reading(self.session_id, f"commit {commit.number}"):
                    fold_records(state, whole.records)
                if state.at_boundary and not state.queued:
                    known = {}
                else:
                    known |= whole.known(commit.number)
                prev = commit.hash
            if goes_on and state.redactions != self.state.redactions:  # What was folded before may have been erased.
                raise Rewritten(self.session_id)
            self._known = known
            self._move(batch[-1], state, sum(len(commit.data) for commit in batch))

    async def at(self, seq: int) -> tuple[State, Commit]:
        """The state just after this event, and the commit that holds it. The event must be folded already."""
        number = await self.chain.find(seq, self.length)
        return await self._replay(number, seq), (await self.chain.read([number]))[0]

    async def event(self, seq: int) -> JsonObject:
        """An event that has been folded."""
        async with aclosing(self.chain.events_after(seq - 1, self.length)) as events:
            return msgspec.json.decode((await anext(events))[1].data, type=JsonObject)

    async def redacted_events(self, seqs: Iterable[int]) -> list[Redacted]:
        return [msgspec.convert(await self.event(seq), Redacted) for seq in seqs]

    async def state_after(self, number: int) -> State:
        """The state at the end of this commit, which must be folded already."""
        return self.state if number == self.length else await self._replay(number)

    async def _replay(self, number: int, until_seq: int | None = None) -> State:
        state, first = State(), 1
        saved = await snapshots.load(self._blobs, self.session_id)
        if (
            saved
            and saved[0].state.redactions == self.state.redactions
            and await self._matches_log(saved[0], number - 1)
        ):
            state, first = saved[0].state, saved[0].length + 1
        async for batch in self.chain.batches(first, number):
            for whole in await self.chain.unpack(batch):
                fold_records(state, whole.records, until_seq)
        return state

    async def state_at(self, seq: int) -> State:
        """The state at a point that a caller named."""
        check_point(self.state, seq)
        if seq == self.state.seq and self.state.at_boundary:
            return self.state
        return (await self.at(seq))[0] if seq else State()

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """For a job that acts on the state without a commit to check it. It raises `Interrupted` after a break."""
        async with self._lock:
            with self._bus.continuity.unbroken():
                if self.needs_recheck:
                    await self.catch_up()
                yield

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Hear of other processes' commits, for `wait_for_change`."""
        subscription = await self._bus.subscribe(self._names.head(self.session_id), self._on_head)
        try:
            yield
        finally:
            await self._bus.unsubscribe(subscription)

    async def wait_for_change(self, check_after_s: float = HEAD_CHECK_S) -> None:
        """Wait until the state may have changed, or `notify` is called."""
        if not self.may_be_behind:
            try:
                async with asyncio.timeout(check_after_s):
                    await self._notified.wait()
                if self._announced_length <= self.length:
                    return
            except TimeoutError:
                pass
        self._announced_length = 0
        await self.refresh()

    def notify(self, _: object = None) -> None:
        self._notified.set()
        self._notified.clear()

    async def _on_head(self, message: Msg) -> None:
        if (number := int(message.data)) > self.length:
            self._announced_length = number
            self.notify()

    def _move(self, commit: Commit, state: State, size_bytes: int) -> None:
        self.state, self.length, self.hash = state, commit.number, commit.hash
        self.bytes_since_snapshot += size_bytes
        if (state.at_boundary and not state.queued) or len(self._known) > MAX_KNOWN_BODIES:
            self._known = {}
        self.notify()

    def _check_not_deleted(self) -> None:
        if tombstone := self.state.deleted:
            raise Deleted(tombstone)
