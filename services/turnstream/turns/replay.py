"""Runs a durable tool's function, and the calls that it makes. `engine/run/nested.py` has the rules."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

from turnstream.agents.calling.stillness import TaskFamily
from turnstream.agents.tools.results import error_reply
from turnstream.engine.fold import run_of
from turnstream.engine.run import calls, nested
from turnstream.engine.state import Call, EndedCall, Run
from turnstream.engine.step import Step
from turnstream.protocol.events import WaitStarted
from turnstream.protocol.tools import ToolReply
from turnstream.protocol.wire import JsonObject
from turnstream.scheduling.claims import LaneClaim, cancel
from turnstream.scheduling.slots import Slots

TakeIn = Callable[[Step], None]
"""Puts an outcome into a step."""

LOOK_S = 0.02
"""How soon after its last move a function is looked at, to see if it can go on."""
MAX_LINGER_S = 5.0
"""A tool that took long to replay keeps its worker for longer, up to this, in case a wait is about to end."""
CHILD_LINGER_S = 2.0
"""A sub-agent often answers soon. A worker with slots to spare waits so long for that, which saves a replay."""
OWN_WORK_S = 10.0
"""While all its calls wait, a function that seems busy with something else is stopped after so long."""
DIFFERS_AFTER_S = 2.0
"""A function may be waiting for a lock that others hold, so one look does not prove that it is stuck."""
SETTLING_TICKS = 16
"""Turns of the event loop between two results, in which the first one passes up through any `gather` or semaphore."""


class Parked(NamedTuple):
    """The function was stopped, after it had been given so many results."""

    delivered: int


class Attempt(Protocol):
    async def perform(self) -> TakeIn: ...
    def settle(self) -> None: ...


class _Answer(asyncio.Future[EndedCall]):
    """What the function waits for."""


@dataclass
class _Request:
    name: str
    args: JsonObject
    answer: _Answer


class Replay:
    """One execution of a durable tool. `commit` writes for it, and `attempt` prepares a call that it has made."""

    def __init__(
        self,
        claim: LaneClaim,
        call: Call,
        args: JsonObject,
        commit: Callable[[Callable[[Step], Any]], Coroutine[Any, Any, Any]],
        attempt: Callable[[Call], Attempt],
        slots: Slots,
    ) -> None:
        self._slots = slots
        self._claim, self._call_id, self._args, self._commit, self._attempt = claim, call.id, args, commit, attempt
        self._recall = nested.Recall(self._run, self._caller)
        self._family, self._loop = TaskFamily(), asyncio.get_running_loop()
        self._new: deque[_Request] = deque()  # Asked for, and not yet in the log.
        self._answers: dict[str, _Answer] = {}  # By the call's id, until the function is given the result.
        self._unwanted: list[str] = []
        self._running: dict[str, tuple[Attempt, asyncio.Task[TakeIn]]] = {}
        self._finished: list[str] = []
        self._delivered = 0
        self.memory_looks = list(self._caller.memory_looks)
        self._parallel = self._closed = self._news = False
        self._began_at = self._moved_at = self._busy_at = self._loop.time()
        self._linger_s: float | None = None

    @property
    def is_catching_up(self) -> bool:
        return not self._recall.is_complete

    def ask(self, name: str, args: JsonObject) -> asyncio.Future[EndedCall]:
        """To cancel the future is to stop the call."""
        answer = _Answer()
        if self._closed:  # As when a `finally` makes a call, while the function is being stopped for a wait.
            answer.cancel()
            return answer
        self._parallel |= bool(self._answers or self._new)
        if logged := self._recall.take(name, args):
            self._expect(logged.id, answer)
        else:
            self._new.append(_Request(name, args, answer))
        self._moved_at = self._loop.time()
        self._wake()
        return answer

    async def run(self, job: Coroutine[Any, Any, ToolReply], timeout_s: float) -> ToolReply | Parked:
        """`timeout_s` bounds each stretch of the function's own work, since its calls have limits of their own."""
        function = self._family.start(job)
        function.add_done_callback(self._wake)
        try:
            outcome = await self._drive(function, timeout_s)
        finally:
            self._closed = True
            for answer in [*self._answers.values(), *(request.answer for request in self._new)]:
                answer.cancel()
            await cancel([function, *(task for _, task in self._running.values())])
        if isinstance(outcome, ToolReply) and outcome.is_error and (done := nested.work_done(self._caller)):
            content = [*outcome.result.content, *error_reply(done).result.content]
            return ToolReply(content=content, details=outcome.details, is_error=True)
        return outcome

    async def _drive(self, function: asyncio.Task[ToolReply], timeout_s: float) -> ToolReply | Parked:
        while True:
            self._news = False
            await self._deliver()
            if self._recall.is_complete:
                if self._linger_s is None:
                    self._linger_s = min(4 * (self._loop.time() - self._began_at), MAX_LINGER_S)
                if refusal := await self._write(starting=not function.done()):
                    return error_reply(refusal)
                if not function.done():
                    await self._launch()
            if self._has_result:
                continue
            if not self._running:
                if function.done():
                    return self._checked(function.result())
                if outcome := self._look(timeout_s):
                    return outcome
            if not await self._pause():
                return Parked(self._delivered)  # The run is being aborted, which ends the call.

    @property
    def _run(self) -> Run:
        return run_of(self._claim.log.state)

    @property
    def _caller(self) -> Call:
        if not (caller := self._run.calls.get(self._call_id)) or caller.result:
            raise asyncio.CancelledError  # The tool that made this call has ended it.
        return caller

    @property
    def _has_result(self) -> bool:
        ended = self._caller.ended
        return self._delivered < len(ended) and ended[self._delivered].id in self._answers

    def _expect(self, call_id: str, answer: _Answer) -> None:
        def on_done(_: object) -> None:
            if answer.cancelled():
                self._unwanted.append(call_id)
                self._wake()

        self._answers[call_id] = answer
        answer.add_done_callback(on_done)

    async def _deliver(self) -> None:
        while self._has_result:
            ended = self._caller.ended[self._delivered]
            self._delivered += 1
            if not (answer := self._answers.pop(ended.id)).cancelled():
                answer.set_result(ended)
            for _ in range(SETTLING_TICKS if self._parallel else 1):
                await asyncio.sleep(0)
            self._moved_at = self._loop.time()

    async def _write(self, *, starting: bool) -> str | None:
        """One commit, of the outcomes that have come and the calls that can start. Returns why one may not."""
        unwanted, self._unwanted = self._unwanted, []
        await cancel([self._running[call_id][1] for call_id in unwanted if call_id in self._running])
        finished = [self._running.pop(call_id) for call_id in self._finished if call_id in self._running]
        self._finished.clear()
        outcomes = [task.result() for _, task in finished if not task.cancelled()]
        new = list(islice(self._new, nested.room(self._caller) + len(outcomes) if starting else 0))
        if not (unwanted or outcomes or new):
            return None

        def decide(step: Step) -> list[Call | str]:
            for outcome in outcomes:
                outcome(step)
            for call_id in unwanted:
                calls.stop(step, call_id, "Stopped: the calling tool cancelled it.")
            if new:
                nested.begin_durable(step, self._call_id, self._args)
                nested.note_looks(step, self._call_id, self.memory_looks)
            room = nested.room(step.run.calls[self._call_id])
            return [nested.start(step, self._call_id, request.name, request.args) for request in new[:room]]

        started = await self._commit(decide)
        for attempt, _ in finished:
            attempt.settle()
        for call in started:
            if isinstance(call, str):
                return call
            # One that was cancelled meanwhile is logged too, so that a replay cannot take an equal call for it.
            self._expect(call.id, self._new.popleft().answer)
        self._moved_at = self._loop.time()
        return None

    def _startable(self) -> list[Call]:
        within = calls.open_within(self._run, self._caller) if self._recall.is_complete and not self._run.abort else []
        return [
            call
            for call in within
            if not (call.is_idle or call.id in self._running or self._answers[call.id].cancelled())
        ]

    async def _launch(self) -> None:
        if self._startable():
            await self._claim.confirm()  # For the hooks. Each call confirms again before its tool.
            for call in self._startable():
                self._start(call)

    def _start(self, call: Call) -> None:
        attempt = self._attempt(call)
        self._running[call.id] = attempt, (task := asyncio.create_task(attempt.perform()))
        task.add_done_callback(lambda _: self._finished.append(call.id))
        task.add_done_callback(self._wake)

    def _checked(self, reply: ToolReply) -> ToolReply:
        if self._recall.is_complete:
            return reply
        return error_reply(f"{self._difference()} It failed: {reply.text}" if reply.is_error else self._difference())

    def _difference(self) -> str:
        return self._recall.difference((self._new[0].name, self._new[0].args) if self._new else None)

    def _look(self, timeout_s: float) -> ToolReply | Parked | None:
        """What to do about a function none of whose calls is running, if anything."""
        now = self._loop.time()
        if (quiet_s := now - self._moved_at) < LOOK_S:
            return None
        if self._recall.is_complete and nested.only_waits(self._run, self._caller, self._delivered):
            if quiet_s < CHILD_LINGER_S and self._may_stay_for_child():
                return None
            if quiet_s >= OWN_WORK_S or (quiet_s >= (self._linger_s or 0) and self._is_still()):
                return Parked(self._delivered)
            return None
        if not self._recall.is_complete and (self._new or self._answers):
            self._busy_at = max(self._busy_at, self._moved_at) if self._is_still() else now
            if now - self._busy_at >= DIFFERS_AFTER_S:
                return error_reply(self._difference())
        return self._checked(error_reply(f"Timed out after {timeout_s:g} s.")) if quiet_s >= timeout_s else None

    def _may_stay_for_child(self) -> bool:
        """A tenant's run never stays: it counts against the tenant's `max_runs`, so it could keep its child out."""
        if self._claim.log.state.tenant or not self._slots.has_spare():
            return False
        waits = (call.wait for call in calls.open_within(self._run, self._caller))
        return any(isinstance(wait, WaitStarted) and wait.kind == "agent" for wait in waits)

    def _is_still(self) -> bool:
        return self._family.is_still(lambda awaited: isinstance(awaited, _Answer))

    async def _pause(self) -> bool:
        """Wait for news, from the function, a call or another writer. False if the run is to stop."""
        seen, quiet_s = self._claim.log.state, self._loop.time() - self._moved_at
        timer = None if self._running else self._loop.call_later(min(max(LOOK_S, quiet_s / 4), 0.5), self._wake)
        try:
            return (
                await self._claim.until(lambda: self._news or self._claim.log.state is not seen) and not self._run.abort
            )
        finally:
            if timer:
                timer.cancel()

    def _wake(self, _: object = None) -> None:
        self._news = True
        self._claim.log.notify()
