"""How many tokens a run may still use, and whether its tenant may spend more. A sub-agent's count for its parent."""

from collections.abc import Iterator
from typing import NamedTuple

from turnstream.engine.fold import run_of
from turnstream.engine.policy import Policy
from turnstream.engine.state import State
from turnstream.protocol.replies import TenantInfo


class _Budget(NamedTuple):
    scope: str
    spent: int
    limit: int
    remedy: str


def exceeded(state: State, policy: Policy) -> str | None:
    for scope, spent, limit, remedy in _budgets(state, policy):
        if spent >= limit:
            return f"The {scope} has used {spent:,} tokens of its budget of {limit:,}. Raise {remedy}."
    return None


def cap_refusal(tenant: TenantInfo | None, model: str, *, priced: bool) -> str | None:
    """Why a tenant's cap forbids a call of this model, if it does."""
    if not tenant or tenant.monthly_cost is None:
        return None
    if tenant.cost >= tenant.monthly_cost:
        return (
            f"The tenant has spent {tenant.cost:.10g} of its monthly cost of {tenant.monthly_cost:.10g} in "
            f"{tenant.month}. Raise its monthlyCost, and then send `retry`."
        )
    if not priced:
        return f"The model {model} has no price, so it cannot run under the tenant's monthly cost. Give it a price."
    return None


def tokens_left(state: State, policy: Policy) -> int | None:
    return min((max(0, budget.limit - budget.spent) for budget in _budgets(state, policy)), default=None)


def _budgets(state: State, policy: Policy) -> Iterator[_Budget]:
    if policy.run_tokens is not None:
        yield _Budget("run", run_of(state).tokens, policy.run_tokens, "budget.run_tokens")
    if policy.session_tokens is not None:
        yield _Budget("session", state.usage.total_tokens, policy.session_tokens, "budget.session_tokens")
    if state.task and state.task.tokens is not None and not state.task.answer:
        yield _Budget("sub-agent", state.usage.total_tokens, state.task.tokens, "its parent's budget")
