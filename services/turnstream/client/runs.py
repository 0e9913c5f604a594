"""One run from the caller's side: start it, keep its guest and its token attached, and see it settle."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from turnstream.client.following.follower import Position, in_order
from turnstream.client.following.live import SILENCE_S, Listener, listen
from turnstream.client.following.partial import typed_events
from turnstream.client.outputs import schema_of, typed_output
from turnstream.client.requests import Requester
from turnstream.client.serving.hosting import Guest, serve_guest
from turnstream.client.values import CancellationToken, RunCancelled, RunFailed, RunResult
from turnstream.protocol.commands import Abort, GetState, Prompt, ResumePending
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import (
    AgentSettled,
    AnyEvent,
    InputFinished,
    SessionDeleted,
    SessionPoint,
    typed_event,
)
from turnstream.protocol.replies import Accepted, Done, SessionState
from turnstream.protocol.tolerant import read
from turnstream.protocol.wire import JsonObject

_ENDINGS = ("input_finished", "agent_settled")


@dataclass(frozen=True)
class _Started:
    command: Prompt | ResumePending
    run_id: str
    input_id: str
    seq: int


@dataclass(frozen=True)
class Run:
    """A run that is yet to be asked for."""

    requester: Requester
    session_id: str
    command: Prompt | ResumePending
    agent: str | Guest | None
    cancel: CancellationToken | None
    output_type: Any = None

    async def result(self) -> RunResult | None:
        """None if there was nothing to resume. The client does the waiting, so it outlasts any api replica."""
        async with listen(self.requester, self.session_id, *_ENDINGS) as listener, self._started() as run:
            if run is None:
                return None
            finished, settled = await self._ending(run, listener)
        if finished is None and not settled.aborted:  # A resumed run's input can still be in its queue.
            raise RunFailed("The run ended before it reached its queued input.", None, run.run_id)
        if finished and finished.outcome not in ("completed", "aborted", "cleared"):  # Failed, or a newer outcome.
            message = finished.error_message or f"The run's outcome is {finished.outcome!r}."
            raise RunFailed(message, finished.error_code, run.run_id, finished.incomplete)
        if (
            not finished
            or finished.outcome != "completed"
            or (settled.aborted and self.cancel and self.cancel.cancelled)
        ):
            raise RunCancelled(run.run_id)
        kind = self._output_type
        return RunResult(
            output=finished.output if kind is None else typed_output(kind, finished.output, run.run_id),
            text=finished.text or "",
            citations=tuple(finished.citations or ()),
            incomplete=finished.incomplete,
            usage=finished.usage,
            run_id=run.run_id,
            input_id=run.input_id,
            point=SessionPoint(session_id=self.session_id, seq=settled.seq),
        )

    async def events(self) -> AsyncGenerator[AnyEvent, None]:
        async with listen(self.requester, self.session_id, "*") as listener, self._started() as run:
            assert run is not None
            head = (await self._state()).seq if self._may_have_settled else run.seq
            ordered = in_order(self.requester, self.session_id, listener, Position(run.seq - 1), head)
            async with aclosing(typed_events(self.requester, self.session_id, ordered)) as events:
                async for event in events:
                    if event.run_id == run.run_id or isinstance(event, SessionDeleted):
                        yield event
                        if isinstance(event, AgentSettled):
                            return

    @property
    def _output_type(self) -> Any:
        """The caller's, or else the guest's own."""
        has_own = isinstance(self.command, Prompt) and self.command.output_schema is not None
        if self.output_type is not None or has_own or isinstance(self.agent, str | None):
            return self.output_type
        return self.agent.output_type

    def _with_output_schema(self) -> Prompt | ResumePending:
        if isinstance(self.command, ResumePending) or self.command.output_schema is not None:
            return self.command
        if (kind := self._output_type) is not None:
            return replace(self.command, output_schema=schema_of(kind))
        return replace(
            self.command, output_schema=None if isinstance(self.agent, str | None) else self.agent.output_schema
        )

    @property
    def _may_have_settled(self) -> bool:
        """The caller's own requestId may name a run that settled long ago, of which nothing will be heard."""
        return self.command.request_id is not None

    @asynccontextmanager
    async def _started(self) -> AsyncIterator[_Started | None]:
        if self.cancel and self.cancel.cancelled:
            raise RunCancelled
        command = self._with_output_schema()
        async with AsyncExitStack() as stack:
            if self.agent is None or isinstance(self.agent, str):
                command = replace(command, agent=self.agent)
            else:
                guest = serve_guest(self.requester.nc, self.requester.subjects, self.session_id, self.agent)
                command = replace(command, guest=await stack.enter_async_context(guest))
            reply = await self.requester.send(command, JsonObject, self.session_id)
            if reply.get("pending") is False:
                yield None
                return
            accepted = read(reply, Accepted)
            assert accepted.run_id is not None
            run = _Started(command, accepted.run_id, accepted.input_id, accepted.seq)
            if self.cancel:
                await stack.enter_async_context(_in_background(self._abort_when_cancelled(run, self.cancel)))
            if command.guest or (command.agent and isinstance(command, ResumePending)):
                await stack.enter_async_context(_in_background(self._resume_if_suspended(run)))
            yield run

    async def _ending(self, run: _Started, listener: Listener) -> tuple[InputFinished | None, AgentSettled]:
        """Wait until the run has settled. The log is read only if its ending was not heard in full."""
        finished, settled = await _ending_in(self._heard_during(run, listener), run)
        if not (finished and settled):
            finished, settled = await _ending_in(self.requester.read_events(self.session_id, run.seq), run)
        if not settled:
            raise CommandError("not_found", f"The session {self.session_id} was deleted or restored during the run.")
        return finished, settled

    async def _heard_during(self, run: _Started, listener: Listener) -> AsyncGenerator[JsonObject, None]:
        must_check = self._may_have_settled
        while not must_check or (await self._state()).run_id == run.run_id:
            must_check = not await listener.wait()
            while fields := listener.take():
                yield await self.requester.whole_event(fields, self.session_id)

    async def _abort_when_cancelled(self, run: _Started, cancel: CancellationToken) -> None:
        await cancel.wait()
        await self.requester.send(Abort(run_id=run.run_id), Done, self.session_id)

    async def _resume_if_suspended(self, run: _Started) -> None:
        """The worker suspends a run whose guest it cannot reach, as when this connection drops for a while.

        It takes seconds to notice, so a run that still seemed healthy when it was joined may be suspended later.
        """
        while True:
            await asyncio.sleep(SILENCE_S)
            with suppress(CommandError):  # The next round tries again.
                state = await self._state()
                if state.status == "awaiting_guest" and state.run_id == run.run_id:
                    resume = ResumePending(
                        agent=run.command.agent,
                        guest=run.command.guest,
                        model=run.command.model,
                        thinking_level=run.command.thinking_level,
                        expected_seq=state.seq,
                    )
                    await self.requester.send(resume, JsonObject, self.session_id)

    async def _state(self) -> SessionState:
        return await self.requester.send(GetState(), SessionState, self.session_id)


async def _ending_in(
    events: AsyncGenerator[JsonObject, None], run: _Started
) -> tuple[InputFinished | None, AgentSettled | None]:
    finished = None
    async with aclosing(events):
        async for fields in events:
            event = typed_event(fields) if fields["type"] in _ENDINGS else None
            if isinstance(event, InputFinished) and run.input_id in event.input_ids:
                finished = event
            elif isinstance(event, AgentSettled) and event.run_id == run.run_id:
                return finished, event
    return finished, None


@asynccontextmanager
async def _in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `work` during the block. A TaskGroup inside a generator would cancel whatever its reader is doing."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
