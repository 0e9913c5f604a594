"""What the engine and the api service are told about an agent."""

from turnstream.agents.agent import Agent, declared_tools
from turnstream.agents.config import Config
from turnstream.agents.hooks import HookRunner
from turnstream.engine.policy import Policy
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import AgentInfo
from turnstream.protocol.tools import GuestDefinition
from turnstream.providers import Model, is_named_model


def policy_of(
    config: Config, agent: Agent, model_name: str, guest: GuestDefinition | None = None, guest_token: str | None = None
) -> tuple[Policy, Model | None]:
    """The policy for a run of this agent, or of a guest by value that it hosts, and the model if it can be had."""
    model = config.model(model_name)
    if guest and guest.model == model_name and model_name not in config.model_names:
        model = None
    choices = ", ".join(config.model_names)
    policy = Policy(
        api=model.api if model else "unknown",
        model=model.id if model else model_name,
        context_window=model.context_window if model else 2**31,
        images=bool(model and model.images),
        fault=None if model else f"The model {model_name!r} is not configured for this agent. Use one of: {choices}.",
        guest_token=guest_token,
        hooks=HookRunner.of(agent.hooks).names,
        thinking_level=(guest and guest.thinking_level) or agent.thinking_level,
        steering_mode=agent.steering_mode,
        follow_up_mode=agent.follow_up_mode,
        max_turns=agent.max_turns,
        run_tokens=agent.budget.run_tokens,
        session_tokens=agent.budget.session_tokens,
        max_retries=agent.retry.max_retries,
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
        tools=[tool.spec.name for tool in declared_tools(agent)],
        hooks=sorted(HookRunner.of(agent.hooks).names),
        shell=agent.shell,
        online=False,
    )


def check_model(name: str, agent: AgentInfo | None) -> None:
    if agent and name not in agent.models and not is_named_model(name):
        choices = ", ".join([*agent.models, "anthropic/ID", "openai/ID", "ollama/ID"])
        raise CommandError("invalid_request", f"The model {name!r} is not configured. Use one of: {choices}.")
