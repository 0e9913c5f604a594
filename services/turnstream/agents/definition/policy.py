"""What the engine and the api service are told about an agent."""

from functools import partial

from turnstream.agents.definition.agent import Agent, tool_names
from turnstream.agents.definition.config import CHOSEN_MODEL, Config
from turnstream.agents.definition.digest import definition_digest
from turnstream.agents.definition.hooks import HookRunner
from turnstream.engine.fold import fingerprint
from turnstream.engine.policy import Policy
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import AgentInfo
from turnstream.protocol.tools import GuestDefinition
from turnstream.providers import Model, is_named_model
from turnstream.providers.chain.meter import unanswered_usage
from turnstream.providers.names import NAME_FORMS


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
    others = filter(None, [*config.fallback_names(agent), config.summary_model_name(agent)])
    askable = [one for one in (model, *map(config.model, others)) if one]
    policy = Policy(
        api=model.api if model else "unknown",
        model=model.id if model else model_name,
        context_window=model.context_window if model else 2**31,
        images=bool(model and model.images),
        fault=None if model else f"The model {model_name!r} is not configured for this agent. Use one of: {choices}.",
        awaits_choice=model_name == CHOSEN_MODEL,
        agent_version=fingerprint(guest)[:12] if guest else version,
        lost_call_usage=partial(unanswered_usage, model.price) if model and not model.max_concurrent else None,
        guest_token=guest_token,
        hooks=HookRunner.of(agent.hooks).names,
        thinking_level=(guest and guest.thinking_level) or agent.thinking_level,
        steering_mode=agent.steering_mode,
        follow_up_mode=agent.follow_up_mode,
        max_turns=agent.max_turns,
        allows_incomplete=agent.allow_incomplete,
        workspace=agent.workspace,
        run_tokens=agent.budget.run_tokens,
        run_cost=agent.budget.run_cost,
        session_tokens=agent.budget.session_tokens,
        max_tokens=max((one.max_tokens for one in askable), default=0),
        rates=_highest_rates(askable),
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


def _highest_rates(models: list[Model]) -> tuple[float, float] | None:
    prices = [model.price for model in models if model.price]
    if not models or len(prices) < len(models):
        return None
    rates = [*prices, *(tier for price in prices for tier in price.tiers)]
    input_rate = max(max(one.input, one.cache_write or 0) for one in rates)
    return input_rate / 1_000_000, max(one.output for one in rates) / 1_000_000


def info_of(config: Config, agent: Agent) -> AgentInfo:
    return AgentInfo(
        name=agent.name,
        model=config.model_name(agent),
        models=config.model_names,
        thinking_level=agent.thinking_level,
        tools=tool_names(agent),
        hooks=sorted(HookRunner.of(agent.hooks).names),
        shell=agent.shell,
        workspace=agent.workspace,
        memory=True if callable(agent.memory) else agent.memory,
        online=False,
        description=agent.description or None,
        client_tools=agent.client_tools,
        digest=definition_digest(config, agent),
    )


def check_model(name: str, agent: AgentInfo | None) -> None:
    if agent and name not in agent.models and not is_named_model(name):
        choices = ", ".join([*agent.models, *NAME_FORMS])
        raise CommandError("invalid_request", f"The model {name!r} is not configured. Use one of: {choices}.")
