"""Which models are asked for a run or a summary, and in what order."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cachetools import LRUCache

from turnstream.agents.definition.agent import Agent
from turnstream.agents.definition.config import CHOSEN_MODEL, Config
from turnstream.agents.definition.digest import definition_digest
from turnstream.agents.definition.policy import policy_of
from turnstream.engine.policy import Policy, chosen_model, in_asking_order
from turnstream.engine.state import State
from turnstream.protocol.tools import GuestDefinition
from turnstream.providers import AnyModel, Model, as_model


class RunModels(NamedTuple):
    """The models to ask, in order, and the policy of the first. With none, the policy's `fault` says why."""

    policy: Policy
    models: Sequence[Model]


class ModelChoices:
    """Which models answer for one hosted agent. The result depends on the state and the configuration alone."""

    def __init__(self, config: Config, agent: Agent) -> None:
        self._config, self._agent = config, agent
        self._default, self._fallback = config.model_name(agent), config.fallback_names(agent)
        self.version = None if callable(agent.version) else agent.version or definition_digest(config, agent)
        """None if it is a function of the session."""
        self._own_policy = lru_cache(64)(self._policy)
        self._wrapped: LRUCache[int, Model] = LRUCache(1_024)

    def usable(self, given: object) -> str | Model:
        """What the agent's function returned, as a name or a `Model`. Raises ValueError if it is no model."""
        if isinstance(given, str):
            if not self._config.model(given):
                raise ValueError(f"The model {given[:80]!r} is not configured. Add it to `models`, or return a Model.")
            return given
        if not isinstance(given, AnyModel):
            raise ValueError(f"Return a model's name, a Model or a Provider, not a {type(given).__name__}.")
        if isinstance(given, Model):
            return given
        # A provider's gate and health belong to its wrapper, which also keeps its id from being used again.
        if id(given) not in self._wrapped:
            self._wrapped[id(given)] = as_model(given)
        return self._wrapped[id(given)]

    def for_run(
        self, state: State, guest: GuestDefinition | None = None, picked: str | Model | None = None
    ) -> RunModels:
        """`picked` is what the agent's function chose."""
        name = chosen_model(state, self._default, guest.model if guest else None)
        choices = self._choices(picked if picked and name == CHOSEN_MODEL else name, state, guest)
        return _in_order(in_asking_order(state, choices))

    def for_summary(self, state: State) -> RunModels | None:
        """None if the session's own models write its summaries."""
        name = self._config.summary_model_name(self._agent)
        return _in_order(self._choices(name, state, None)) if name else None

    def _policy(self, choice: str | Model) -> tuple[Policy, Model | None]:
        return policy_of(self._config, self._agent, choice, version=self.version)

    def _choices(
        self, first: str | Model, state: State, guest: GuestDefinition | None
    ) -> list[tuple[Policy, Model | None]]:
        names = dict.fromkeys([first, *self._fallback])
        if guest and state.run:
            return [policy_of(self._config, self._agent, name, guest, state.run.guest_token) for name in names]
        return [self._own_policy(name) if isinstance(name, str) else self._policy(name) for name in names]


def _in_order(choices: list[tuple[Policy, Model | None]]) -> RunModels:
    policy = choices[0][0]
    return RunModels(policy, [] if policy.fault else [model for _, model in choices if model])
