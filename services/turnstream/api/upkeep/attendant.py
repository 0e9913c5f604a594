"""Does what a session needs that is no worker's job: passes its deadlines, and delivers its effects."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec.structs import replace

from turnstream.chores import chore
from turnstream.engine.run import work
from turnstream.engine.state import Effect, Report, SendCommand, Spawn, State, Verdict
from turnstream.engine.waiting import children, effects, permits
from turnstream.folders.chunks import checked
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.scheduling.alarm import Alarm
from turnstream.scheduling.consumer import Consumer
from turnstream.store import Store
from turnstream.store.files.handover import commit_with_outputs
from turnstream.store.files.logged import LoggedFolder
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle import create, rebuild
from turnstream.store.log.errors import Deleted, NotFound
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.queues import DEADLINES, EFFECTS, Item

SESSIONS_AT_ONCE = {DEADLINES: 16, EFFECTS: 64}
"""Two queues, so that 10,000 timers that fall due together hold up no child. They are also fired a few at a time, so
that their runs do not all get ahead of a caller's next prompt."""
DRAIN_S = 1.0
LOOK_AGAIN_MS = 12_000
"""How long a cluster's leader that has been replaced may go on answering reads with what it had."""

_HOLDING = work.Due("wait")
"""The work item that the attendant is handling, which its own commits therefore need not queue again."""


class Attendant:
    def __init__(self, store: Store, send: Callable[[str, cmd.Command], Awaitable[object]]) -> None:
        self._store, self._send = store, send
        self._one_at_a_time: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._first_looks: LRUCache[str, int] = LRUCache(100_000)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        store = self._store
        async with AsyncExitStack() as stack:
            for name, slots in SESSIONS_AT_ONCE.items():
                attend = self._attend_at_deadline if name == DEADLINES else self._attend
                consumer = Consumer(store.streams, store.names, "due", name, attend, slots)
                await consumer.start()
                stack.push_async_callback(consumer.stop, DRAIN_S)
            await stack.enter_async_context(chore(Alarm(store).run))
            yield

    async def deliver_effects(self, log: SessionLog) -> None:
        """Deliver until the session owes nothing. A target that cannot be reached holds up no other."""
        async with self._one_at_a_time.setdefault(log.session_id, asyncio.Lock()):
            while owed := effects.by_target(log.state):
                done: list[str] = []

                async def deliver_in_order(queue: list[Effect], done: list[str] = done) -> None:
                    for effect in queue:
                        await self._deliver(log, effect)
                        done.append(effect.id)

                errors = await asyncio.gather(*map(deliver_in_order, owed.values()), return_exceptions=True)
                await log.commit(lambda step, done=done: effects.delivered(step, done), holding=_HOLDING)  # type: ignore[misc]
                if error := next(filter(None, errors), None):
                    raise error

    async def look_up_child(self, parent: SessionLog, child_id: str) -> None:
        """Bring the parent up to date with a child, whether or not the child has reported."""
        try:
            child = (await self._store.logs.current(child_id)).state
        except NotFound:
            await rebuild.check_absent(self._store, child_id)
            await parent.commit(lambda step: children.miss(step, child_id))
        except (Deleted, Damaged) as error:
            reason = "Its session was deleted." if isinstance(error, Deleted) else "Its session is damaged."
            await parent.commit(lambda step: children.lose(step, child_id, reason))
        else:
            await self._hear(parent, child, reported=False)

    async def _hear(self, parent: SessionLog, child: State, *, reported: bool) -> State:
        progress = await self._as_stored(parent.state, children.progress_of(child))
        hear = partial(children.hear, child_id=child.session_id, progress=progress, reported=reported)
        return await commit_with_outputs(self._store, parent, child, lambda step, copied: hear(step, returned=copied))

    async def _as_stored(self, parent: State, progress: children.Progress) -> children.Progress:
        """What a child says is from outside, for its parent. While no worker can judge it, this raises."""
        if not (progress.answer or progress.open or progress.ended):
            return progress
        guard = await self._store.guards.of(parent)
        try:
            answer, opened, ended = await guard.value((progress.answer, progress.open, progress.ended), "result")
        except CommandError as error:
            if error.code == "unavailable":
                raise
            return children.withheld(progress)
        return replace(progress, answer=answer, open=opened, ended=ended)

    async def _attend(self, item: Item) -> float | None:
        with self._store.bus.continuity.unbroken():  # What a restore has undone must not reach another session.
            log = await self._store.logs.cached(item.session_id)
            return await self._attend_to(log)

    async def _attend_at_deadline(self, item: Item) -> float | None:
        """Attend to a session whose reminder has fallen due.

        In a cluster, a leader that has been replaced may answer with an old log that lacks the deadline, and the
        reminder is gone by then. So a look that finds nothing to write is repeated once that leader has stepped down.
        """
        log, now = self._store.logs.handle(item.session_id), self._store.clock()
        again_s = await self._attend(item)
        if again_s is not None or not self._store.bus.clustered or log.state.updated_at >= now:
            return again_s
        if now - self._first_looks.get(item.session_id, 0) > 4 * LOOK_AGAIN_MS:
            self._first_looks[item.session_id] = now
        left_ms = self._first_looks[item.session_id] + LOOK_AGAIN_MS - now
        return left_ms / 1000 if left_ms > 0 else None

    async def _attend_to(self, log: SessionLog) -> float | None:
        store = self._store
        await log.commit(lambda step: None, holding=_HOLDING)
        # While children are being made or ask for permits, a look at all of them each time would cost too much.
        in_touch = log.state.permits and log.state.effects
        just_made = {effect.target for effect in log.state.effects if isinstance(effect.body, Spawn)}
        await self.deliver_effects(log)
        if not (just_made or in_touch):
            for child_id in log.state.children:
                await self.look_up_child(log, child_id)
        if (at_ms := work.next_look_ms(log.state, store.clock())) and at_ms <= store.clock():
            return 0.5  # Something has to happen first, such as the end of an abort.
        if at_ms:
            await store.queues.add(log.session_id, work.Due("wait", at_ms=at_ms))
        return None

    async def _deliver(self, log: SessionLog, effect: Effect) -> None:
        match effect.body:
            case Spawn() as spawn:
                if reason := await self._spawn(log.state, effect, spawn):
                    await log.commit(lambda step: children.lose(step, effect.target, reason), holding=_HOLDING)
            case Report():
                try:
                    parent = await self._store.logs.cached(effect.target)
                    if log.session_id in (await self._hear(parent, log.state, reported=True)).child_ids:
                        return
                    self._check_absence_is_certain(effect)
                except (Deleted, Damaged):
                    pass
                except NotFound:
                    await rebuild.check_absent(self._store, effect.target)
                await log.commit(permits.lose_parent, holding=_HOLDING)
            case Verdict() as verdict:
                try:
                    asker = await self._store.logs.cached(effect.target)
                    if not await asker.commit(lambda step: permits.receive(step, verdict)):
                        self._check_absence_is_certain(effect)
                except (Deleted, Damaged):
                    pass
                except NotFound:
                    await rebuild.check_absent(self._store, effect.target)
            case SendCommand():
                try:
                    await self._send(effect.target, effects.command_of(effect))
                except CommandError as error:
                    if error.code == "unavailable":  # Any other refusal is final: the target has moved on, or is gone.
                        raise
                    if isinstance(error, NotFound):
                        await rebuild.check_absent(self._store, effect.target)
                    elif error.code == "not_found" and not isinstance(error, Deleted):
                        self._check_absence_is_certain(effect)

    async def _spawn(self, parent: State, effect: Effect, spawn: Spawn) -> str | None:
        """Make the child, or return why it cannot be made."""
        if not (host := await self._store.catalog.agents.get(spawn.agent)):
            self._check_absence_is_certain(effect)
            return f"No agent named {spawn.agent!r} is hosted."
        if spawn.files and not host.value.workspace:
            return "It has no workspace, and so cannot take `files`. Put what it needs in its task."
        guard = self._store.guards.of_new(replace(parent, session_id=effect.target, run=None), host.value)
        try:
            task, metadata = await guard.value(spawn.prompt, "input"), await guard.value(parent.metadata, "metadata")
            for file in spawn.files if guard.before_log else ():  # They are copied as they are, or not at all.
                await guard.check_path(file.path)
                chunks = LoggedFolder(self._store.contents, parent.session_id, parent.files).read(file)
                async for _ in checked(guard.file(chunks), file.hash, file.path):
                    pass
        except CommandError as error:
            if error.code == "unavailable":
                raise
            return "Its task or one of its files did not pass its before_log hook."
        spawn, parent = replace(spawn, prompt=task), replace(parent, metadata=metadata)
        try:
            with suppress(Deleted):
                await create.spawn(self._store, effect.target, spawn, parent, host.value)
        except CommandError as error:
            if not spawn.files or error.code == "unavailable":
                raise
            return f"Its files could not be copied. {error.message}"
        return None

    def _check_absence_is_certain(self, effect: Effect) -> None:
        """Before giving up on an effect whose agent, child or wait is not there: raise if that read may be old."""
        if self._store.bus.clustered and self._store.clock() < effect.owed_at + LOOK_AGAIN_MS:
            raise CommandError("unavailable", f"Work for {effect.target} waits in case NATS has changed its leader.")
