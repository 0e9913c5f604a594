"""Whether a run, with all that descends from it, is within its budgets, and whether its tenant may spend more."""

from collections.abc import Sequence

from turnstream.engine import notes
from turnstream.engine.fold import run_of
from turnstream.engine.policy import Policy
from turnstream.engine.state import NO_USAGE, Limits, Permit, State
from turnstream.engine.step import Step
from turnstream.protocol.replies import TenantInfo

RENEW_AFTER_MS = 22 * 3_600_000
"""Less than a day, so that a daily timer renews its budget even when a tick is late or the clocks go forward."""


def limits_of(state: State, policy: Policy) -> Limits:
    allowed = state.task.tokens if state.task and not state.task.answer else None
    session_tokens = min((limit for limit in (policy.session_tokens, allowed) if limit is not None), default=None)
    return Limits(policy.run_tokens, policy.run_cost, session_tokens)


def exceeded(state: State, policy: Policy) -> str | None:
    """Why the run may call no model, if it may not."""
    if (permit := state.own_permit) and permit.refusal:
        return permit.refusal
    return refusal(state, run_of(state).origin, limits_of(state, policy), priced=bool(policy.rates or policy.fault))


def refusal(state: State, origin: str, limits: Limits, *, priced: bool) -> str | None:
    used = state.origin_usage.get(origin, NO_USAGE)
    for scope, spent, limit, key in (
        ("run", used.total_tokens, limits.run_tokens, "run_tokens"),
        ("run", used.cost or 0, limits.run_cost, "run_cost"),
        ("session", state.usage.total_tokens, limits.session_tokens, "session_tokens"),
    ):
        if limit is not None and spent >= limit:
            amount = f"spent {spent:,.10g}" if key == "run_cost" else f"used {spent:,} tokens"
            return f"The {scope} has {amount} of its budget of {limit:,}. Raise budget.{key}."
    if limits.run_cost is not None and not priced:
        return (
            "A model that may be asked has no price, so it cannot run under budget.run_cost. "
            "Give a price to the model, its fallbacks and the model that writes summaries."
        )
    return None


def renew_if_old(step: Step, origin: str) -> None:
    """Recurring work would use up any one budget in the end. So its origin gets a new one about once a day."""
    if step.now_ms - step.state.budget_began_at.get(origin, step.now_ms) >= RENEW_AFTER_MS:
        step.note(notes.BudgetRenewed(origin=origin, at=step.now_ms))


def has_room(state: State, permit: Permit, held: Sequence[Permit]) -> bool:
    """Whether the permit's budgets would have something left if each call that is under way used all that it may."""
    limits, used = permit.limits, state.origin_usage.get(permit.origin, NO_USAGE)
    of_origin = [other.call for other in held if other.origin == permit.origin]
    at_most = (
        (used.total_tokens + sum([call.tokens for call in of_origin]), limits.run_tokens),
        ((used.cost or 0) + sum([call.cost or 0 for call in of_origin]), limits.run_cost),
        (state.usage.total_tokens + sum([other.call.tokens for other in held]), limits.session_tokens),
    )
    return all(limit is None or amount < limit for amount, limit in at_most)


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
