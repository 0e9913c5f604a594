"""The door to a provider. Every model call for a session passes it: answers, fallbacks, trials and summaries.

The chain asks the door just before it sends a call, after any wait at the model's gate. The door checks the run's
budgets and the tenant's cap then, and is told afterwards what the call used.
"""

import asyncio
from contextlib import suppress
from typing import Self

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.run import budgets, work
from turnstream.engine.state import NO_USAGE, Limits, State
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import Usage
from turnstream.providers import Draft, Model, ModelError, ModelRequest, Providers
from turnstream.providers.errors import NotAdmitted
from turnstream.scheduling.claims import LaneClaim
from turnstream.scheduling.consumer import LEASE_S
from turnstream.store import Store
from turnstream.store.tables.tabs import Tab
from turnstream.telemetry import spans


class ProviderDoor:
    """For the calls of one answer or one summary. Make them, and commit their usage, inside `async with`."""

    def __init__(self, claim: LaneClaim, policy: Policy, store: Store, providers: Providers) -> None:
        self.providers = providers
        self._claim, self._policy, self._store = claim, policy, store
        self._state = claim.log.state
        self._tab = Tab(store.tenants.tabs, self._state.tenant)
        self._charged: list[Usage] = []

    def usage(self, *, besides: Usage | None = None) -> Usage:
        """What the calls have used. `besides` is the usage of a draft, which is logged with its own answer."""
        return sum((usage for usage in self._charged if usage is not besides), NO_USAGE)

    async def complete(self, model: Model, request: ModelRequest, draft: Draft) -> None:
        """As `Providers.complete`. Raises NotAdmitted."""
        draft._payer = self
        with self._tab.calling():
            await spans.complete(self._state, self.providers, model, request, draft)

    async def admit(self, model: Model) -> None:
        log = self._claim.log
        try:
            tenant = await self._store.tenants.under_cap(log.state, log.clock())
        except CommandError as error:
            raise ModelError("transient", f"The tenant's cap cannot be read. {error}", unavailable=False) from error
        if refusal := self._overspent(log.state) or budgets.cap_refusal(tenant, model.id, priced=True):
            raise NotAdmitted(refusal)
        if refusal := budgets.cap_refusal(tenant, model.id, priced=model.price is not None):
            raise NotAdmitted(refusal, of_this_model=True)

    def charge(self, usage: Usage) -> None:
        if usage.total_tokens or usage.cost:
            self._charged.append(usage)
            self._tab.add(usage.cost or 0.0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            if self._charged and isinstance(error, asyncio.CancelledError | work.Superseded):
                await self._log_interrupted(superseded=isinstance(error, work.Superseded))
        finally:
            if self._tab.cost:
                counting = self._store.background(self._store.spend.count(self._claim.log.state))
                counting.add_done_callback(lambda _: self._tab.close())
            else:
                self._tab.close()

    def _overspent(self, state: State) -> str | None:
        """Why the budgets forbid another call, counting those that have passed this door and are not yet logged."""
        if self._charged:
            step = Step(state, now_ms=0, nonce="")
            step.note(notes.Spent(usage=self.usage()))
            state = step.state
        if state.active_run:
            return budgets.exceeded(state, self._policy)
        # A summary that a caller has asked for belongs to no run.
        return budgets.refusal(state, "", Limits(session_tokens=self._policy.session_tokens), priced=True)

    async def _log_interrupted(self, *, superseded: bool) -> None:
        """Log the usage alone, since the worker is shutting down or has lost its claim."""

        def decide(step: Step) -> None:
            run, before = step.state.run, self._state.run
            held = step.state.claims.get(self._claim.lane) == self._claim.holder
            if self._claim.lane == "summary":
                # An abort takes a summary's claim away. The commit that logs a summary's usage releases it.
                unlogged = superseded or held
            else:
                # Whoever takes an answer over from a lost worker logs an estimate for it.
                unlogged = bool(held and run and before and run.answer is not None and run.answer == before.answer)
            if unlogged:
                step.note(notes.Spent(usage=self.usage()))

        with suppress(CommandError, TimeoutError):
            async with asyncio.timeout(LEASE_S):
                await self._claim.log.commit(decide, holding=work.Due(self._claim.lane, self._claim.agent))
