"""Programs that were written against the release. Each takes a `Client`, and returns JSON."""

import asyncio

import msgspec

from tests.side_by_side.agents import LARGE_BYTES, echo
from turnstream import Agent, RunCancelled, events
from turnstream.protocol.events import EVENT_TYPES


async def use_every_command(client, folder):
    """Returns what it was told along the way, and the sessions that it made."""
    session = await client.create_session(name="A tour", key="tour", metadata={"folder": folder})
    first = await session.run("call echo")
    told = {"answer": first.text}
    told["streamed"] = [event.type async for event in session.stream("Hello.")][-1]

    async for event in session.stream("call refund"):
        if isinstance(event, events.ApprovalRequested):
            await session.approve(event.approval_id, True, actor="ada")

    head = (await session.get_state()).seq
    waiting = asyncio.create_task(session.run("call gated"))
    async for event in session.watch(after=head):
        if isinstance(event, events.ToolExecutionStart):
            break
    await session.steer("A steer.")
    await session.follow_up("A follow-up.")
    await session.clear_queue()
    await session.abort()
    try:
        await waiting
    except RunCancelled:
        told["aborted"] = True

    told["guest"] = (await session.run("call echo", agent=Agent(name="visitor", tools=[echo]))).text
    await session.run("x" * LARGE_BYTES)
    await session.set_session_name("Renamed")
    await session.set_thinking_level("off")
    await session.set_model("")
    await session.append_entry("note", {"n": 1})
    told["shell"] = (await session.bash("echo hi")).output
    await session.commands()
    await session.compact()
    told["inspected"] = len((await session.inspect(first.point)).messages)
    fork = await session.fork(first.point)
    told["fork"] = (await fork.run("Hello.")).text
    await session.rewind(first.point)
    await fork.close()
    await (await client.create_session()).delete()
    told["listed"] = [info.name async for info in client.sessions(key="tour")]
    told["agents"] = [agent.name for agent in await client.agents()]
    return told, [session.id, fork.id]


async def read_session(client, session_id):
    """Decode all that the client can read of a session. Returns the `seq` of each event that it was given."""
    session = await client.open_session(session_id)
    await session.messages()
    await session.get_state()
    assert session_id in [info.session_id async for info in client.sessions()]
    return list(map(_check_strictly, await session.events()))


async def read_feed(client, session_id, last_seq):
    """The `seq` of the session's events on the feed, up to this one. Other sessions' events are decoded too."""
    seqs = set()
    async with client.feed() as feed:
        async for event in feed:
            _check_strictly(event)
            if event.session_id == session_id:
                seqs.add(event.seq)
                if event.seq >= last_seq:
                    break
    return sorted(seqs)


def _check_strictly(event):
    """The client passes on what it cannot read. A program in another language may have only the release's schemas."""
    if kind := EVENT_TYPES.get(event.type):
        msgspec.convert(event.raw, kind)
    return event.seq


async def read_durably(client, name, count):
    """The `seq` of the next events for this durable reader."""
    seqs = []
    async with client.feed(durable=name) as feed:
        async for event in feed:
            seqs.append(event.seq)
            if len(seqs) == count:
                break
    return seqs


async def run_for_output(client):
    result = await (await client.create_session()).run("Go.", output_type=dict[str, bool])
    return result.output
