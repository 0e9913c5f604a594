"""The chain that a model call passes through. Each link wraps the next:

    fallback   `Providers.complete_first` chooses the model
    gate       `Gate` waits for a free place, and for a rate limit to lift
    meter      `Meter` asks whether the call may be sent, and then counts and prices it
    dialect    `HttpProvider` speaks to the server; a model in this process answers here itself

A call is one attempt. Retries are the session's business, because they are counted in its log.
"""

import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from cachetools import LRUCache
from msgspec.structs import replace

from turnstream.protocol.messages import Usage
from turnstream.providers.chain.gate import Gate, rate_limit_s
from turnstream.providers.chain.meter import Meter
from turnstream.providers.credentials import secrets_of
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError, NotAdmitted
from turnstream.providers.http.calls import HttpProvider
from turnstream.providers.http.endpoint import SERVICE_ENDPOINTS, Endpoints
from turnstream.providers.models import Model
from turnstream.providers.provider import LocalModel, Provider
from turnstream.providers.request import ModelRequest
from turnstream.secrecy import SECRETS

MAX_MODELS = 1_024
UNHEALTHY_S = 30


class Fit(NamedTuple):
    """How a conversation of about `tokens` stands to the models' windows. It is kept within `window`.

    A smaller model that overflows would have it compacted for good, so that comes after any failure that `is_retried`.
    """

    window: int = 0
    tokens: int = 0
    is_retried: Callable[[ModelError], bool] = lambda error: False


ANY_FIT = Fit()


@dataclass(slots=True)
class _Chain:
    first_link: Provider
    unhealthy_until: float = 0


class Providers:
    """Calls models, and keeps what one process knows of each: its connections, its gate and its health."""

    def __init__(self) -> None:
        self._endpoints = Endpoints()
        self._chains: LRUCache[Hashable, _Chain] = LRUCache(MAX_MODELS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._endpoints.close()

    async def complete(self, model: Model, request: ModelRequest, draft: Draft) -> None:
        """Write the model's answer into `draft`, or raise ModelError. Cancelling closes the connection."""
        draft._answered_by = model
        SECRETS.add(secrets_of(model), lasting=False)
        SERVICE_ENDPOINTS.set(self._endpoints)
        try:
            await self._chain(model).first_link.answer(request, draft)
            draft._finish()
            await draft._writer.flush()
        except ModelError:
            raise
        except Exception as error:
            # A run must end visibly whatever was raised, and a provider may be the user's own code.
            raise ModelError("final", f"The call to the model {model.id} raised {error!r}.") from error

    async def complete_first(
        self,
        models: Sequence[Model],
        request_for: Callable[[Model], Awaitable[ModelRequest]],
        draft: Draft,
        complete: Callable[[Model, ModelRequest, Draft], Awaitable[None]] | None = None,
        fit: Fit = ANY_FIT,
    ) -> None:
        """Ask the models in turn, the healthy ones first, until one is available. `draft._answered_by` says which.

        A draft never holds the words of two models. If a model fails after it has written something, its error is
        raised with `_has_fallback` set, and a call with a new draft begins with the next model.

        `complete` stands in for the method of that name, for a caller that traces and pays for each model's call.
        """
        waiting = sorted(self.healthy_first(models), key=lambda model: model.context_window < fit.tokens)
        failures: list[tuple[Model, ModelError, Usage]] = []
        while waiting:
            model = waiting.pop(0)
            request, chain = await request_for(model), self._chain(model)
            if len(models) > 1:  # Nobody waits for a rate limit to lift before every model has been asked.
                request = replace(request, max_wait_s=0)
            draft.usage, draft.stop_reason = Usage(), "stop"
            try:
                await (complete or self.complete)(model, request, draft)
            except NotAdmitted as refusal:
                if not refusal.of_this_model or model is models[0]:
                    raise
            except ModelError as error:
                if error.kind == "overflow" and model.context_window < fit.window and not draft._writer.progress:
                    waiting = [other for other in waiting if other.context_window > model.context_window]
                elif not error.unavailable:
                    raise
                elif len(models) > 1:  # An agent with no fallback does not move other agents to theirs.
                    chain.unhealthy_until = time.monotonic() + (rate_limit_s(error) or UNHEALTHY_S)
                if draft._writer.progress:
                    error._has_fallback = any(map(self._is_healthy, waiting))
                    raise
                failures.append((model, error, draft.usage))
                draft._errors.append((model, error.message))
            else:
                chain.unhealthy_until = 0
                return
        model, failure, draft.usage = min(failures, key=lambda one: _distance_from_recovery(one[0], one[1], fit))
        draft._answered_by = model
        if len(models) == 1 or not rate_limit_s(failure):
            raise failure
        # Asked alone, the model's call waits at its gate.
        await self.complete_first([model], request_for, draft, complete)

    def healthy_first(self, models: Sequence[Model]) -> list[Model]:
        """The models in their order, except that those which were lately unavailable come last."""
        return sorted(models, key=lambda model: not self._is_healthy(model))

    def _is_healthy(self, model: Model) -> bool:
        return self._chain(model).unhealthy_until <= time.monotonic()

    def _chain(self, model: Model) -> _Chain:
        # Equal tables share a gate. Two models in this process may be equal and still answer differently.
        key = id(model) if isinstance(model, LocalModel) else model
        if not (chain := self._chains.get(key)):
            link: Provider = model if isinstance(model, LocalModel) else HttpProvider(model)
            chain = self._chains[key] = _Chain(Gate(model, Meter(model, link)))
        return chain


def _distance_from_recovery(model: Model, error: ModelError, fit: Fit) -> tuple[int, int]:
    """Of many failures, the best is a rate limit that lifts soon, and the next best is any that may pass."""
    if error.kind == "overflow":
        return 2, -model.context_window
    if error.kind != "transient":
        return 4, 0
    return 0 if rate_limit_s(error) else 1 if fit.is_retried(error) else 3, error.retry_after_ms or 0
