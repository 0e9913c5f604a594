"""What an agent's functions and hooks are told, and how such a function is called."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self

from turnstream.agents.threads import RunInThread, is_async
from turnstream.engine.state import State
from turnstream.protocol.tools import DepsT
from turnstream.protocol.wire import JsonObject


@dataclass(frozen=True)
class SessionContext(Generic[DepsT]):
    """The session that a function is called for. `run_id` is None outside a run.

    `metadata` and `tenant` are the session's. `deps` is what the agent's function of that name gave, or else None.
    """

    session_id: str
    run_id: str | None
    agent: str
    metadata: JsonObject
    tenant: str | None = None
    deps: DepsT = field(default=None, repr=False)  # type: ignore[assignment]

    @classmethod
    def _of(cls, state: State, deps: Any = None) -> Self:
        run = state.run
        agent = run.agent if run else state.agent
        return cls(state.session_id, run.id if run else None, agent, state.metadata or {}, state.tenant, deps)


ContextFunction = Callable[[SessionContext], Any]


async def evaluate(function: ContextFunction, ctx: SessionContext, run: RunInThread) -> Any:
    """Only a coroutine is awaited: a pool of connections is often awaitable too, and is then the value itself."""
    ctx = replace(ctx, metadata=deepcopy(ctx.metadata))
    value = function(ctx) if is_async(function) else await run(lambda: function(ctx))
    return await value if inspect.iscoroutine(value) else value
