"""Answers the api service's questions about a hosted agent: its slash commands, and its tools' arguments."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from nats.aio.msg import Msg

from turnstream.agents import HostedAgent
from turnstream.agents.definition.agent import may_have_tool
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import CommandList, CommandOutput
from turnstream.protocol.wire import Wire, encode
from turnstream.scheduling.agent_requests import Answer, Question
from turnstream.scheduling.claims import cancel
from turnstream.store import Store

MAX_AT_ONCE = 256
ANSWER_ROOM_BYTES = 64


@asynccontextmanager
async def serve_agent_requests(store: Store, hosted: HostedAgent) -> AsyncIterator[None]:
    bus, transfers = store.bus, store.transfers
    tasks: set[asyncio.Task[None]] = set()

    async def reply_to(question: Question) -> Wire:
        if len(tasks) > MAX_AT_ONCE:
            raise CommandError("busy", "The worker is running too many slash commands. Try again.")
        if question.tool_call:
            name, args = question.tool_call
            tool = (await hosted.tools()).get(name)
            if not tool and not may_have_tool(hosted.agent, name):
                raise CommandError("invalid_request", f"The agent has no tool named {name} now.")
            if fault := tool and await tool.check(args):
                raise CommandError("invalid_request", fault)
        if question.name is None:
            return CommandList(commands=hosted.commands())
        output = await hosted.execute_command(
            question.name, question.args, question.session_id, question.metadata, question.tenant
        )
        if len(data := encode(reply := CommandOutput(output=output))) > bus.max_bytes - ANSWER_ROOM_BYTES:
            return await transfers.offer(question.session_id, data, sealed="before_log" in hosted.hooks.names)
        return reply

    async def answer(message: Msg) -> None:
        try:
            question = msgspec.json.decode(message.data, type=Question)
            left_out = hosted.tools_left_out() if question.name is None else None
            outcome = Answer(msgspec.to_builtins(await reply_to(question)), tools_left_out=left_out or None)
        except CommandError as error:
            outcome = Answer(error=(error.code, error.message[:2_000]))
        bus.publish(message.reply, encode(outcome))

    async def take(message: Msg) -> None:
        tasks.add(task := asyncio.create_task(answer(message)))
        task.add_done_callback(tasks.discard)

    subscription = await bus.subscribe(store.names.agent(hosted.agent.name), take, queue="workers")
    try:
        yield
    finally:
        await bus.unsubscribe(subscription)
        await cancel(list(tasks))
