"""A rehearsal's model calls: what they cost, when they are tried again, and when no more are made."""

import asyncio
import itertools
import random

from turnstream.engine.policy import Policy
from turnstream.protocol.messages import Usage
from turnstream.providers import Draft, Model, ModelError, ModelRequest, Providers
from turnstream.rehearsal.logs import Skipped

MAX_FAILURES_IN_A_ROW = 25


class Calls:
    """These calls do not pass `provider_door`, since no session or tenant pays for them."""

    def __init__(self, providers: Providers, max_cost: float | None) -> None:
        self._providers, self._max_cost = providers, max_cost
        self.usage = Usage()
        self._failures = self._in_flight = 0
        self._dearest = 0.0
        self._ended = asyncio.Condition()

    def check_not_stopped(self) -> None:
        if self._max_cost is not None and (self.usage.cost or 0) >= self._max_cost:
            raise Skipped(f"The rehearsal reached its limit on cost, {self._max_cost:g}.")
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            raise Skipped(f"The rehearsal stopped, since {MAX_FAILURES_IN_A_ROW} calls in a row had failed.")

    def check_priced(self, model: Model) -> None:
        if self._max_cost is not None and not model.price:
            raise Skipped(f"The model {model.id} has no price, so a limit on cost cannot hold. Give it a `price`.")

    async def ask(self, model: Model, request: ModelRequest, policy: Policy) -> Draft:
        """With the agent's retries, and no fallback: another model's answer would say nothing of this one."""
        self.check_priced(model)
        for attempt in itertools.count(1):
            try:
                draft = await self._once(model, request)
                break
            except ModelError as error:
                delay_ms = policy.retry_delay_ms(attempt, error.retry_after_ms, random.random())
                if error.kind != "transient" or delay_ms is None:
                    self._failures += error.unavailable
                    raise Skipped(f"The call to the model {model.id} failed. {error.message}") from None
                await asyncio.sleep(delay_ms / 1000)
        self._failures = 0
        return draft

    async def _once(self, model: Model, request: ModelRequest) -> Draft:
        async with self._ended:
            await self._ended.wait_for(self._has_room)
            self.check_not_stopped()
            self._in_flight += 1
        draft = Draft()
        try:
            await self._providers.complete(model, request, draft)
        finally:
            self.usage += draft.usage
            self._dearest = max(self._dearest, draft.usage.cost or 0)
            self._in_flight -= 1
            async with self._ended:
                self._ended.notify_all()
        return draft

    def _has_room(self) -> bool:
        """Near the limit, and until a call has shown what one costs, calls go one at a time."""
        if self._max_cost is None or not self._in_flight:
            return True
        return bool(self._dearest) and (self.usage.cost or 0) + self._in_flight * self._dearest < self._max_cost
