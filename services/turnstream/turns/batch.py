"""Runs the calls of one answer in parallel, and logs each result as it comes."""

import asyncio
from collections.abc import Awaitable, Callable

from turnstream.agents import GuestGone
from turnstream.engine import loop
from turnstream.engine.fold import run_of
from turnstream.engine.run import calls
from turnstream.engine.state import Call
from turnstream.engine.step import Step
from turnstream.scheduling.claims import LaneClaim, cancel
from turnstream.turns.execution import Execution
from turnstream.turns.prepare import OfferedTools
from turnstream.turns.replay import TakeIn
from turnstream.turns.runtime import AgentRuntime


async def run_batch(
    claim: LaneClaim,
    runtime: AgentRuntime,
    tools: OfferedTools,
    advance: Callable[[TakeIn], Awaitable[loop.Action | None]],
) -> loop.Action | None:
    """Returns the action that follows the batch."""
    log = claim.log
    running: dict[str, asyncio.Task[TakeIn]] = {}
    finished: list[str] = []
    executions: dict[str, Execution] = {}

    def startable() -> list[Call]:
        """The calls to start now. More may come later, as when one is approved."""
        run = run_of(log.state)
        return [] if run.abort else [call for call in calls.runnable(run) if call.id not in running]

    def start(call: Call) -> None:
        executions[call.id] = execution = Execution(claim, runtime, tools, call)
        running[call.id] = task = asyncio.create_task(execution.perform())
        task.add_done_callback(lambda _: finished.append(call.id))
        task.add_done_callback(log.notify)

    try:
        while True:
            if startable():
                await claim.confirm()  # For the hooks. Each call confirms again before its tool.
            for call in startable():
                start(call)
            stopped = not await claim.until(lambda: finished or startable())
            guest_gone = any(_raised(task, GuestGone) for task in running.values())
            if stopped or guest_gone or run_of(log.state).abort:
                await cancel(list(running.values()))
            elif not finished:
                continue
            tasks = [running.pop(call_id) for call_id in finished]
            ended = [executions.pop(call_id) for call_id in finished]
            finished.clear()
            results = [task.result() for task in tasks if not task.cancelled() and not _raised(task, GuestGone)]

            def take_in(step: Step, results: list[TakeIn] = results, guest_gone: bool = guest_gone) -> None:
                for result in results:
                    result(step)
                if guest_gone:
                    loop.suspend(step)

            action = await advance(take_in)
            for execution in ended:
                execution.settle()
            if not isinstance(action, loop.RunTools):
                return action
    finally:
        await cancel(list(running.values()))


def _raised(task: "asyncio.Task[TakeIn]", kind: type[Exception]) -> bool:
    return task.done() and not task.cancelled() and isinstance(task.exception(), kind)
