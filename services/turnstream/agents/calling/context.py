"""What an agent's functions and hooks are told, and how such a function is called."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from typing import Any, Generic, Self

from turnstream.agents.calling.threads import RunInThread, is_async
from turnstream.engine.state import State
from turnstream.protocol.messages import UserMessage
from turnstream.protocol.page_context import page_context_of
from turnstream.protocol.tools import DepsT
from turnstream.protocol.wire import JsonObject


@dataclass(frozen=True)
class SessionContext(Generic[DepsT]):
    """The session that a function is called for. `run_id` is None outside a run.

    `metadata` and `tenant` are the session's. `deps` is what the agent's function of that name gave, or else None.
    `page_context` is what an AG-UI page said that it showed, with the input that is being answered.
    `version` is the agent's for this run. Only its functions for instructions, model and headers are told it.
    """

    session_id: str
    run_id: str | None
    agent: str
    metadata: JsonObject
    tenant: str | None = None
    deps: DepsT = field(default=None, repr=False)  # type: ignore[assignment]
    page_context: list[JsonObject] = field(default_factory=list)
    version: str | None = field(default=None, kw_only=True)

    @classmethod
    def _of(cls, state: State, deps: Any = None) -> Self:
        run = state.run
        agent = run.agent if run else state.agent
        shown = deepcopy(_page_context(state))
        return cls(state.session_id, run.id if run else None, agent, state.metadata or {}, state.tenant, deps, shown)


def _page_context(state: State) -> list[JsonObject]:
    """The page context of the latest input that has one, among the inputs that the run is answering."""
    if not (run := state.run):
        return []
    if run.prompt:
        return page_context_of(run.prompt.message.metadata)
    since_asked = takewhile(lambda entry: entry.seq >= run.request_seq, reversed(state.context))
    # A compaction may have taken the input out of the context, and a retry out of the run's messages.
    for message in chain(reversed(run.messages), (entry.message for entry in since_asked)):
        if (
            isinstance(message, UserMessage)
            and message.input_id in run.unanswered
            and page_context_of(message.metadata)
        ):
            return page_context_of(message.metadata)
    return []


ContextFunction = Callable[[SessionContext], Any]


async def evaluate(function: ContextFunction, ctx: SessionContext, run: RunInThread) -> Any:
    """Only a coroutine is awaited: a pool of connections is often awaitable too, and is then the value itself."""
    ctx = replace(ctx, metadata=deepcopy(ctx.metadata))
    value = function(ctx) if is_async(function) else await run(lambda: function(ctx))
    return await value if inspect.iscoroutine(value) else value
