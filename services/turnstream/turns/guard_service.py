"""Runs a hosted agent's `before_log` and `post_answer`, for this process and for any other."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import msgspec
from nats.aio.msg import Msg

from turnstream.agents import Block, HookContext, HostedAgent
from turnstream.agents.calling.containment import CallFailed, guarded
from turnstream.agents.calling.context import SessionContext
from turnstream.agents.calling.deps import deps_for_run
from turnstream.agents.documents.all_text import all_text
from turnstream.bus import large
from turnstream.bus.core import NoAnswer
from turnstream.bus.discovery import discover
from turnstream.engine.policy import GUARDS
from turnstream.pools import Holder, Pool, on_behalf_of
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.formats import FORMAT
from turnstream.protocol.messages import AssistantMessage
from turnstream.protocol.wire import encode
from turnstream.scheduling.claims import cancel
from turnstream.store import Store
from turnstream.store.tables.guards import NewText, Question, Verdict

logger = logging.getLogger(__name__)

MAX_AT_ONCE = 1_024
_DISCOVERY_S = 0.25


@asynccontextmanager
async def serve_guards(store: Store, hosted: HostedAgent) -> AsyncIterator[None]:
    bus, name, hooks = store.bus, hosted.agent.name, GUARDS & hosted.hooks.names
    tasks: set[asyncio.Task[None]] = set()
    places = Pool("guards", MAX_AT_ONCE)
    store.guards.host(name, hooks, partial(_judge, hosted))

    async def handle(data: bytes) -> bytes:
        question = msgspec.json.decode(data, type=Question)
        try:
            with on_behalf_of(Holder.of(question.tenant, "session", question.session_id)), places.take():
                return encode(await _judge(hosted, question))
        except CommandError as error:
            return encode(Verdict(refusal=(error.code, error.message)))

    async def answer(message: Msg) -> None:
        with suppress(NoAnswer):
            await large.answer(bus, message, handle)

    async def take(message: Msg) -> None:
        tasks.add(task := asyncio.create_task(answer(message)))
        task.add_done_callback(tasks.discard)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(lambda: cancel(list(tasks)))
        for hook in hooks:
            subscription = await bus.subscribe(store.names.guard(name, hook), take, queue="workers")
            stack.push_async_callback(bus.unsubscribe, subscription)
        yield


async def check_no_older_process(store: Store, agents: list[str]) -> None:
    """A process of an earlier version would store and publish these agents' texts without asking their hooks."""
    replicas = await discover(store.bus.nc, store.names.namespace, _DISCOVERY_S)
    if older := sorted(str(replica) for replica in replicas if replica.format < FORMAT):
        raise ConfigError(
            f"The agent {agents[0]} has before_log or post_answer, which these processes of an earlier version would "
            f"pass over: {', '.join(older[:20])}. Upgrade or stop them first, and then add the hook."
        )


async def _judge(hosted: HostedAgent, question: Question) -> Verdict:
    ctx: HookContext = HookContext(
        question.session_id, question.run_id, hosted.agent.name, question.metadata, question.tenant
    )
    if question.answer:
        return await _post_answer(hosted, ctx, question.answer)
    texts = [await hosted.hooks.before_log(replace(ctx, source=source), text) for source, text in question.texts]
    return Verdict(texts, [await _file(hosted, replace(ctx, source="file"), data) for data in question.files])


async def _file(hosted: HostedAgent, ctx: HookContext, data: bytes) -> NewText | None:
    try:
        found = await all_text(data)
    except CommandError as error:
        raise CommandError(error.code, f"A file cannot be checked. {error.message}") from None
    if not (found and found.text):
        return None
    text = await hosted.hooks.before_log(ctx, found.text)
    if text == found.text:
        return None
    # The encoding may be a wrong guess. Using it again gives back the bytes of all that the hook has left alone.
    return NewText(text.encode(found.encoding, "replace"), found.is_document)


async def _post_answer(hosted: HostedAgent, ctx: HookContext, message: AssistantMessage) -> Verdict:
    """Another worker has the run, as a guest's, so the deps are made for this one call."""
    agent = hosted.agent
    if function := agent.deps:
        about: SessionContext = SessionContext(ctx.session_id, ctx.run_id, ctx.agent, ctx.metadata, ctx.tenant)
        label = f"The deps function of the agent {agent.name}"
        try:
            ctx = replace(
                ctx, deps=await guarded(lambda: deps_for_run(function, about), label, agent.function_timeout_s)
            )
        except CallFailed as failure:
            logger.warning("%s failed: %s", label, failure, extra={"session_id": ctx.session_id})
            return Verdict(refusal=("failed", "The post_answer hook failed. The worker's log says why."))
    verdict = await hosted.hooks.post_answer(ctx, message)
    if isinstance(verdict, Block):
        return Verdict(refusal=("forbidden", verdict.reason))
    return Verdict([] if verdict is None else [verdict])
