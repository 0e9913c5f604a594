"""Rewriting one log.

The log is copied to segments of a new *edition* while the session goes on. Only for its last few commits is the stream
sealed. One compare-and-set on the catalog then puts the new segments in place, together with a new stream whose first
commit has the `redacted` event. So after a crash the log is either all old, or all new and vouched for.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import takewhile
from operator import is_

from msgspec.structs import replace

from turnstream.engine import loop, notes
from turnstream.engine.redaction import decisions
from turnstream.engine.redaction.erasers import Eraser
from turnstream.engine.redaction.traces import LogEraser
from turnstream.engine.state import Lane, State
from turnstream.engine.step import Step
from turnstream.folders.chunks import run_all
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.formats import FORMAT
from turnstream.protocol.replies import RedactedSession
from turnstream.protocol.wire import JsonObject
from turnstream.store.files.collector import UPLOAD_LASTS_MS
from turnstream.store.format import commits
from turnstream.store.format.commits import Commit, Envelope, Known, Unpacked
from turnstream.store.format.versions import Damaged, reading
from turnstream.store.lifecycle import generations
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.errors import BrokenLink, Rewritten
from turnstream.store.log.session_log import MAX_KNOWN_BODIES, SessionLog, fold_records
from turnstream.store.names import salt
from turnstream.store.redaction import leftovers
from turnstream.store.redaction.files import FileEraser
from turnstream.store.tables import segments
from turnstream.store.tables.segments import Segment, SegmentWriter

Warn = Callable[[str, decisions.Caution], Awaitable[bool]]
"""Tells a claim's holder what was erased. False if it does not answer."""

_CATCH_UP_ROUNDS = 4
_MAX_RACES = 20
_COMMITS_BETWEEN_PAUSES = 8
"""A run of another session takes dozens of turns of the event loop, and waits for this many commits in each."""


class Rewrite:
    """Nothing is written unless something is found. It raises `Rewritten` if another redaction gets in first.

    With `is_repeat`, the request's id has already taken effect on this log, and a find raises `StillThere`.
    """

    def __init__(
        self, store: StoreParts, log: SessionLog, eraser: Eraser, files: FileEraser, *, is_repeat: bool
    ) -> None:
        self._store, self._log, self._eraser, self._files = store, log, eraser, files
        self._is_repeat = is_repeat
        self._records = LogEraser(eraser)
        self._old_edition = log.chain.location.edition
        self._edition = segments.next_edition(self._old_edition)
        self._until_ms = store.clock() + UPLOAD_LASTS_MS // 2  # Later, the sweep may drop the new files' blobs.
        self._length, self._hash = 0, ""  # How far the log has been read.
        # The rest is used from the first change on.
        self._kept: list[Segment] = []
        self._writer: SegmentWriter | None = None
        self._state = State()
        self._known: Known = {}
        self._seqs: list[int] = []
        self._vouched: dict[int, str] = {}
        self._rewritten: dict[int, ev.RewrittenCommit] = {}

    async def run(self, command: cmd.Redact, warn: Warn) -> RedactedSession | None:
        log = self._log
        for _ in range(_CATCH_UP_ROUNDS):
            await self._read_to(log.length)
            await log.refresh()
            if log.length == self._length:
                break
        if not self._writer:
            self._check_edition()
            return None
        for _ in range(_MAX_RACES):
            await log.commit(decisions.seal)
            if log.state.archived and (done := await self._put_in_place(command, warn, log.state, log.length)):
                return done
        raise CommandError("unavailable", "Too many writers are racing for this session. Send the request again.")

    async def _put_in_place(
        self, command: cmd.Redact, warn: Warn, before: State, length: int
    ) -> RedactedSession | None:
        """None if the session has got a new stream meanwhile."""
        store, new = self._store, self._store.logs.new(self._log.session_id)
        assert self._writer
        await self._read_to(length)
        written = await self._writer.finish()
        unwarned = await self._warn_workers(before, warn)
        if await new.chain.length() != length:
            return None
        location, dropped = new.chain.location, self._files.dropped
        if location.edition != self._old_edition or location.segments[: len(self._kept)] != self._kept:
            raise Rewritten(new.session_id)
        await leftovers.expect(store, new.session_id, new.chain.generation, [content.blob for content in dropped])

        erased_until = max((content.begun_at for content in dropped), default=0)
        rewriting = decisions.Rewriting(
            self._seqs.copy(), [*self._rewritten.values()], self._files.changed_versions, erased_until
        )

        def decide(step: Step) -> RedactedSession:
            step.note(notes.Woken(edition=self._edition))
            return decisions.conclude(step, command, rewriting, before, unwarned)

        new.length, new.hash = self._length, self._hash
        new.bytes_since_snapshot = sum(segment.size for segment in self._kept + written)
        done = loop.decide_and_apply_due(step := new.step(self._state), decide)
        if not await generations.begin(store, new, step, self._kept + written, self._until_ms, self._edition):
            return None
        if new.bytes_since_snapshot > segments.TARGET_BYTES:  # Every process has to load the session again.
            await new.save_snapshot()
        await generations.queue_work(store, new)
        await run_all(map(store.contents.staged.remove, self._files.staged))
        return done

    async def _warn_workers(self, state: State, warn: Warn) -> list[Lane]:
        """Returns the lanes whose workers were not reached. A summary is cheap to write again, and is not warned."""
        caution = decisions.Caution.of(self._eraser)
        holders = {lane: holder for lane, holder in state.claims.items() if lane != "summary"}
        answers = await asyncio.gather(*(warn(holder, caution) for holder in holders.values()))
        warned = {lane for lane, answered in zip(holders, answers, strict=True) if answered}
        return [lane for lane in state.claims if lane not in warned]

    async def _read_to(self, length: int) -> None:
        """It checks each link, since vouching for a commit that has been tampered with would hide that."""
        chain = self._log.chain
        async with aclosing(chain.in_bulk(self._length + 1, length)) as batches:
            async for batch in batches:
                self._check_edition()
                clean = [] if self._writer else [*takewhile(lambda one: not self._eraser.may_change(one.data), batch)]
                prev, wanted = chain.check_links(clean, self._hash), batch[len(clean) :]
                for commit, whole in zip(wanted, await chain.unpack(wanted), strict=True):
                    if whole.prev != prev:
                        raise BrokenLink(self._log.session_id, commit.number)
                    await self._take(commit, whole)
                    prev = commit.hash
                    if not commit.number % _COMMITS_BETWEEN_PAUSES:
                        await asyncio.sleep(0)
                self._length, self._hash = batch[-1].number, prev

    async def _take(self, commit: Commit, whole: Unpacked) -> None:
        # A commit refers to the bodies of earlier ones by their places, which a rewrite changes.
        old, must_repack = whole.records, not self._rewritten.keys().isdisjoint(whole.refers_to)
        search = must_repack or self._eraser.may_change(commit.data)
        records = await self._files.erase(old) if search else old
        records = self._records.erase(records, search=search, in_files=records != old)
        is_changed = len(records) != len(old) or not all(map(is_, records, old))
        if not self._writer:
            if not is_changed:
                return
            if self._is_repeat:
                raise decisions.StillThere(self._log.session_id)
            await self._begin_copy(commit.number)
        assert self._writer
        if is_changed or must_repack:
            commit, added = await self._repacked(commit, whole.envelope, records)
            events = zip(filter(commits.is_event, records), filter(commits.is_event, old), strict=True)
            self._seqs += [event["seq"] for event, was in events if event is not was]
        else:
            added = None
        with reading(commit.origin, f"commit {commit.number}"):
            fold_records(self._state, records)
        if (self._state.at_boundary and not self._state.queued) or len(self._known) > MAX_KNOWN_BODIES:
            self._known = {}
        else:
            self._known |= whole.known(commit.number) if added is None else added
        await self._writer.add([commit])

    async def _repacked(self, commit: Commit, old: Envelope, records: list[JsonObject]) -> tuple[Commit, Known]:
        if commit.hash != commit.digest:
            await self._check_vouched(commit)
        data, added = commits.pack(
            records,
            self._known,
            version=FORMAT,
            number=commit.number,
            commit_id=old.id,
            salt=salt(),
            was=commit.hash,
            prev=old.prev,
            seq=old.seq,
            time=old.time,
        )
        new = Commit(commit.number, commit.origin, data)
        self._rewritten[new.number] = ev.RewrittenCommit(number=new.number, was=new.hash, now=new.digest)
        return new, added

    async def _check_vouched(self, commit: Commit) -> None:
        """Or rewriting it once more would make an edit by anyone else pass for a redaction."""
        if commit.number not in self._vouched:
            events = await self._log.redacted_events(self._log.state.redactions)
            self._vouched = {one.number: one.now for event in events for one in event.commits}
        if self._vouched.get(commit.number) != commit.digest:
            self._check_edition()
            raise Damaged(self._log.session_id, f"commit {commit.number} was edited")

    async def _begin_copy(self, first_changed: int) -> None:
        store, log = self._store, self._log
        # The sweep of an earlier release would take the new segments for replaced ones. This keeps it off the session.
        while (entry := await store.catalog.locations.get(log.session_id)) and entry.value.v < FORMAT:
            if entry.value.deleted:
                log.chain.move_to(entry)  # It raises.
            await store.catalog.locations.swap(log.session_id, replace(entry.value, v=FORMAT), entry.revision)
        # The last segment is not kept, since archiving may replace it at any moment.
        self._kept = [segment for segment in log.chain.location.segments[:-1] if segment.last < first_changed]
        self._writer = SegmentWriter(store.blobs, log.session_id, self._edition)
        async for batch in log.chain.in_bulk(self._kept[-1].last + 1 if self._kept else 1, first_changed - 1):
            await self._writer.add(batch)
        if first_changed > 1:
            self._state = (await log.state_after(first_changed - 1)).copy()
        self._check_edition()

    def _check_edition(self) -> None:
        if self._log.chain.location.edition != self._old_edition:
            raise Rewritten(self._log.session_id)
