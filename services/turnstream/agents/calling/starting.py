"""The last check before a tool's effect: that this worker still has the run.

Time can pass between the worker's decision to call a tool and the call itself, as a thread starts or a server is
waited for. Another worker may have taken over meanwhile. So each kind of tool calls `confirm_start` last of all, with
no `await` between that and its effect.
"""

from abc import abstractmethod
from collections.abc import Sequence

from turnstream.engine.state import ValueForm
from turnstream.protocol.tools import ToolContext


class ClaimedContext(ToolContext):
    """The context of a call that a worker makes. A tool that a client hosts, or a test calls, has no claim to check."""

    _found_tools: Sequence[str] = ()
    """What the call has found, if it is a search. That is logged with its result."""

    _value_form: ValueForm | None = None
    """Where the call's result has its value, if its tool knows."""

    @abstractmethod
    def _may_start(self) -> bool:
        """Whether the claim was confirmed just now. Any thread may ask."""

    @abstractmethod
    async def _confirm_claim(self) -> None:
        """Return when `_may_start` is true, or raise."""


def report_form(ctx: ToolContext, form: ValueForm | None) -> None:
    if isinstance(ctx, ClaimedContext):
        ctx._value_form = form


def may_start(ctx: ToolContext) -> bool:
    return not isinstance(ctx, ClaimedContext) or ctx._may_start()


async def confirm_start(ctx: ToolContext) -> None:
    if isinstance(ctx, ClaimedContext):
        await ctx._confirm_claim()
