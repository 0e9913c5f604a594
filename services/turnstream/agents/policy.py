"""What the engine and the api service are told about an agent."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cachetools import LRUCache

from turnstream.agents.agent import Agent, tool_names
from turnstream.agents.config import CHOSEN_MODEL, Config
from turnstream.agents.digest import definition_digest
from turnstream.agents.hooks import HookRunner
from turnstream.engine.budgets import cap_refusal
from turnstream.engine.fold import fingerprint
from turnstream.engine.policy import Policy, chosen_model
from turnstream.engine.state import State
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import AgentInfo, TenantInfo
from turnstream.protocol.tools import GuestDefinition
from turnstream.providers import AnyModel, Model, as_model, is_named_model


class RunModels(NamedTuple):
    """The models to ask, in order, and the policy of the first. With none, the policy's `fault` says why."""

    policy: Policy
    models: Sequence[Model]


class ModelChoices:
    """Which models answer for one hosted agent. The result depends on the state and the configuration alone."""

    def __init__(self, config: Config, agent: Agent) -> None:
        self._config, self._agent = config, agent
        self._default, self._fallback = config.model_name(agent), config.fallback_names(agent)
        self._version = agent.version or definition_digest(config, agent)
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
        """`picked` is what the agent's function chose.

        A run that has moved to a fallback stays there, which keeps its prompt cache and its signed thinking.
        """
        run, name = state.run, chosen_model(state, self._default, guest.model if guest else None)
        choices = self._choices(picked if picked and name == CHOSEN_MODEL else name, state, guest)
        if choices[0][1] and run and (last := run.answer) and last.error_kind not in ("transient", "final"):
            choices.sort(key=lambda choice: (choice[0].api, choice[0].model) != (last.api, last.model))
        return _in_order(choices)

    def for_summary(self, state: State) -> RunModels | None:
        """None if the session's own models write its summaries."""
        name = self._config.summary_model_name(self._agent)
        return _in_order(self._choices(name, state, None)) if name else None

    def _policy(self, choice: str | Model) -> tuple[Policy, Model | None]:
        return policy_of(self._config, self._agent, choice, version=self._version)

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


def policy_of(
    config: Config,
    agent: Agent,
    choice: str | Model,
    guest: GuestDefinition | None = None,
    guest_token: str | None = None,
    version: str | None = None,
) -> tuple[Policy, Model | None]:
    """The policy for a run of this agent, or of a guest by value that it hosts, and the model if it can be had."""
    model_name, model = (choice, config.model(choice)) if isinstance(choice, str) else (choice.id, choice)
    if guest and guest.model == model_name and model_name not in config.model_names:
        model = None
    choices = ", ".join(config.model_names)
    policy = Policy(
        api=model.api if model else "unknown",
        model=model.id if model else model_name,
        context_window=model.context_window if model else 2**31,
        images=bool(model and model.images),
        fault=None if model else f"The model {model_name!r} is not configured for this agent. Use one of: {choices}.",
        awaits_choice=model_name == CHOSEN_MODEL,
        agent_version=fingerprint(guest)[:12] if guest else version,
        guest_token=guest_token,
        hooks=HookRunner.of(agent.hooks).names,
        thinking_level=(guest and guest.thinking_level) or agent.thinking_level,
        steering_mode=agent.steering_mode,
        follow_up_mode=agent.follow_up_mode,
        max_turns=agent.max_turns,
        run_tokens=agent.budget.run_tokens,
        session_tokens=agent.budget.session_tokens,
        fallbacks=len(agent.fallback),
        max_retries=agent.retry.max_retries,
        retry_for_ms=None if agent.retry.for_s is None else round(agent.retry.for_s * 1000),
        base_delay_ms=agent.retry.base_delay_ms,
        max_delay_ms=agent.retry.max_delay_ms,
        jitter=agent.retry.jitter,
        compacts=agent.compaction.enabled,
        reserve_tokens=agent.compaction.reserve_tokens,
        keep_recent_tokens=agent.compaction.keep_recent_tokens,
    )
    return policy, model


def info_of(config: Config, agent: Agent) -> AgentInfo:
    return AgentInfo(
        name=agent.name,
        model=config.model_name(agent),
        models=config.model_names,
        thinking_level=agent.thinking_level,
        tools=tool_names(agent),
        hooks=sorted(HookRunner.of(agent.hooks).names),
        shell=agent.shell,
        online=False,
        description=agent.description or None,
        client_tools=agent.client_tools,
    )


def within_cap(models: Sequence[Model], tenant: TenantInfo | None) -> tuple[Sequence[Model], str | None]:
    """The models that the tenant's cap lets be asked. If the first is not among them there are none, and a reason."""
    refusals = [cap_refusal(tenant, model.id, priced=model.price is not None) for model in models]
    if refusals and refusals[0]:
        return [], refusals[0]
    return [model for model, refusal in zip(models, refusals, strict=True) if not refusal], None


def check_model(name: str, agent: AgentInfo | None) -> None:
    if agent and name not in agent.models and not is_named_model(name):
        choices = ", ".join([*agent.models, "anthropic/ID", "openai/ID", "ollama/ID"])
        raise CommandError("invalid_request", f"The model {name!r} is not configured. Use one of: {choices}.")
