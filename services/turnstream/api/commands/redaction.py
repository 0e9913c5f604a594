"""The command `redact`: which logs it reaches, and in what order. Each is rewritten by `store/redaction/`.

Any step can be repeated, so a caller that got no reply sends the request again, and that finishes it.
"""

import asyncio
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from turnstream.agents.documents.all_text import all_text
from turnstream.api.commands import guarding
from turnstream.api.upkeep.attendant import Attendant
from turnstream.engine.commands.decisions import check_head, check_point
from turnstream.engine.redaction import decisions
from turnstream.engine.redaction.erasers import Eraser, MessageEraser
from turnstream.pools import Pool
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import clean_path, no_such_file
from turnstream.protocol.replies import RedactedSession, Redaction
from turnstream.protocol.wire import JsonObject
from turnstream.scheduling.claims import Claims
from turnstream.store import Store
from turnstream.store.format.versions import Unreadable
from turnstream.store.lifecycle import create, rebuild
from turnstream.store.log.errors import Deleted, NotFound, Rewritten
from turnstream.store.log.session_log import SessionLog
from turnstream.store.redaction import feed, leftovers
from turnstream.store.redaction.files import FileEraser, WholeFiles, versions_of
from turnstream.store.redaction.rewriting import Rewrite

REWRITES_AT_ONCE = 16
FEED_WAIT_S = 2.0
"""How long a redaction that was not asked to wait gives the feed before it replies."""
FEED_WAIT_EVENTS = 20_000
"""The feed of a longer session cannot be corrected in that time, so it is given none."""
FANOUT_WAIT_S = 5.0
"""After this, and a millisecond for each commit, the api service corrects the feed in place of the fanout service."""
_MAX_RACES = 10


class _Target(NamedTuple):
    """What to erase from one log. `event` holds a message, and `paths` name files."""

    texts: tuple[str, ...] = ()
    short_texts: frozenset[str] = frozenset()
    event: JsonObject | None = None
    paths: frozenset[str] = frozenset()
    hashes: frozenset[str] = frozenset()


class Redactor:
    def __init__(self, store: Store, claims: Claims, attendant: Attendant) -> None:
        self.store, self.claims, self.attendant = store, claims, attendant
        self.slots = Pool("redactions", REWRITES_AT_ONCE)

    async def redact(self, session_id: str, command: cmd.Redact) -> Redaction:
        decisions.check(command)
        with self.store.bus.continuity.unbroken():  # A restore would bring back what has been erased so far.
            log = await self.store.logs.current(session_id)
            if not decisions.earlier_reply(log.state, command):
                check_head(log.state, command)
            family = _Family(self, session_id, command := await self._guarded(log, command))
            await family.redact(session_id, await _target_in(log, command))
        if family.failure:
            raise CommandError(family.failure.code, f"The redaction is not complete. {family.failure.message}")
        if family.with_leftovers:
            correction = self.store.background(self._correct_feed(family.with_leftovers))
            if command.wait:
                await asyncio.shield(correction)
            elif all(done.seq <= FEED_WAIT_EVENTS for done in family.changed.values()):
                await asyncio.wait([correction], timeout=FEED_WAIT_S)
        return Redaction(sessions=[*family.changed.values()], kept=sorted(family.kept))

    async def _guarded(self, log: SessionLog, command: cmd.Redact) -> cmd.Redact:
        """The words that will be logged pass `before_log`. With none of its own, a redaction needs no worker."""
        words = cmd.Redact(replacement=command.replacement, actor=command.actor, reason=command.reason)
        if words == cmd.Redact():
            return command
        words = await guarding.as_stored(await self.store.guards.of(log.state), words)
        decisions.check(
            command := replace(command, replacement=words.replacement, actor=words.actor, reason=words.reason)
        )
        return command

    async def _correct_feed(self, session_ids: set[str]) -> None:
        """The fanout service does that as it reaches the `redacted` event, since only it can keep later events back."""
        began_at = monotonic()
        for session_id in session_ids:
            with suppress(Deleted), self.store.bus.continuity.unbroken():  # A restore may undo the redaction.
                log = await self.store.logs.current(session_id)
                while not await feed.has_reached(self.store, log):
                    if monotonic() > began_at + FANOUT_WAIT_S + log.length / 1000:
                        await feed.correct(self.store, log, log.state.redactions)
                        break
                    await asyncio.sleep(0.05)


async def _target_in(log: SessionLog, command: cmd.Redact) -> _Target:
    if command.path is not None:
        if not await versions_of(log, paths := frozenset([clean_path(command.path)])):
            raise no_such_file(command.path)
        return _Target(paths=paths)
    if command.seq is not None:
        check_point(log.state, command.seq)
        event = await log.event(max(1, command.seq))
        return _Target(event=MessageEraser(event, command.replacement).event)
    assert command.text
    return _Target(texts=(command.text,))


async def _document_text(data: bytes) -> str | None:
    found = await all_text(data)
    return found.text if found else None


class _Family:
    """One request's way through a session, its sub-agents and its forks."""

    def __init__(self, redactor: Redactor, root_id: str, command: cmd.Redact) -> None:
        self._root_id = root_id
        self._redactor, self._store, self._command = redactor, redactor.store, command
        self._clean_until: dict[str, int] = {}
        self.changed: dict[str, RedactedSession] = {}
        self.with_leftovers: set[str] = set()
        self.kept: set[str] = set()
        self.failure: CommandError | None = None

    async def redact(self, session_id: str, target: _Target) -> None:
        """Forks are listed after their parent is rewritten, so any that is not listed copies the new log."""
        waiting, seen = deque([(session_id, False)]), {session_id}
        while waiting:
            one, may_be_copying = waiting.popleft()
            was_redacted = True
            try:
                if may_be_copying:
                    await create.settle_fork(self._store, one)
                was_redacted = await self._with_children(await self._store.logs.current(one), target)
            except Deleted:
                pass
            except NotFound:
                if not await self._store.catalog.marks.get(one):  # It is yet to be made, or the catalog has lost it.
                    await rebuild.check_absent(self._store, one)
            except Unreadable as error:  # The rest of the family is still redacted.
                self.failure = self.failure or error
            forks = [fork for fork in dict.fromkeys(await self._store.index.forks(one)) if fork not in seen]
            seen.update(forks)
            waiting += [(fork, was_redacted) for fork in forks]

    async def _with_children(self, log: SessionLog, target: _Target) -> bool:
        """Returns whether the log has ever been redacted.

        Children go first, so that they report nothing more of the text, and while the parent still says what their
        copies are. They go again afterwards, for what the parent has sent them meanwhile.
        """
        target = await self._as_found_in(log, target)
        await self._children(log, target)
        if self._clean_until.get(log.session_id) != (await log.refresh()).seq:
            await self._rewrite(log, target)
        if (await log.refresh()).effects:  # A slower process may hold one as it was. After this, that has no effect.
            await self._redactor.attendant.deliver_effects(log)
        await self._children(log, target)
        return bool(log.state.redactions)

    async def _as_found_in(self, log: SessionLog, target: _Target) -> _Target:
        """An earlier attempt may have erased it from the parent, and a fork has versions of a file of its own."""
        if event := target.event:
            own = await log.event(min(event["seq"], log.state.seq))
            if (own["sessionId"], own["seq"]) == (event["sessionId"], event["seq"]):
                target = _Target(event=own, paths=MessageEraser(own, self._command.replacement).uploads)
        return target._replace(hashes=await versions_of(log, target.paths)) if target.paths else target

    async def _children(self, log: SessionLog, target: _Target) -> None:
        """A sub-agent has a message only as text that it was given or gave, and a file only as the same bytes."""
        if not log.state.child_ids:
            return
        texts, short_texts, call_ids = target.texts, target.short_texts, set[str | None]()
        if target.event:
            eraser = MessageEraser(target.event, self._command.replacement)
            texts, short_texts = tuple(eraser.finder.texts), eraser.short_texts
            call_ids = {*eraser.call_ids, eraser.message.get("toolCallId")} - {None}
        for child_id in log.state.child_ids if texts or short_texts or target.hashes else ():
            if not call_ids or await self._call_of(child_id) in call_ids:
                await self.redact(child_id, _Target(texts, short_texts, hashes=target.hashes))

    async def _call_of(self, child_id: str) -> str | None:
        with suppress(Deleted, NotFound):
            spawned_by = (await self._store.logs.cached(child_id)).state.spawned_by
            return spawned_by.tool_call_id if spawned_by else None
        return None

    async def _rewrite(self, log: SessionLog, target: _Target) -> None:
        store, session_id = self._store, log.session_id
        async with self._redactor.slots.turn():
            for races_left in reversed(range(_MAX_RACES)):
                try:
                    done = await self._rewrite_once(log, target)
                    break
                except decisions.StillThere as refusal:  # A true repeat still finishes the rest.
                    done, self.failure = None, self.failure or refusal
                    break
                except Rewritten:
                    if not races_left:
                        raise
            if done := done or decisions.earlier_reply(log.state, self._command):
                self.changed[session_id] = done
            if (await log.refresh()).redactions and (entry := await store.catalog.leftovers.get(session_id)):
                await leftovers.remove(store, session_id, entry.value)
                self.with_leftovers.add(session_id)

    async def _rewrite_once(self, log: SessionLog, target: _Target) -> RedactedSession | None:
        replacement, head = self._command.replacement, (await log.refresh()).seq
        eraser = (
            MessageEraser(target.event, replacement)
            if target.event
            else Eraser([*target.texts], replacement, short_texts=target.short_texts)
        )
        whole = WholeFiles(target.paths, target.hashes)
        files = FileEraser(self._store, log, eraser, whole, _document_text, searches=bool(target.texts))
        rewrite = Rewrite(self._store, log, eraser, files, is_repeat=self._is_repeat(log))
        done = await rewrite.run(self._command, self._redactor.claims.warn)
        self._clean_until[log.session_id] = done.seq if done else head
        self.kept |= eraser.kept
        return done

    def _is_repeat(self, log: SessionLog) -> bool:
        """Whether a request with this id has taken effect on the log, which is then not rewritten again.

        A sub-agent is rewritten all the same, for what its parent sent it before being rewritten.
        """
        if log.state.spawned_by and log.session_id != self._root_id:
            return False
        done = decisions.earlier_reply(log.state, self._command)
        return bool(done and done.session_id == log.session_id)
