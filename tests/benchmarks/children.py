"""One call to each of 20 sub-agents, whose model takes 1 s."""

import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import turnstream
from tests.support.nats import NatsServer
from turnstream.testing import Call, ScriptedModel

CHILDREN = 20


async def think_for_a_second(_request):
    await asyncio.sleep(1)
    return "Found."


def hand_over(request):
    if request.messages[-1].role == "user":
        return [Call("helper", task=f"Task {number}.") for number in range(CHILDREN)]
    return str([message.text for message in request.messages].count("Found."))


async def main(rounds):
    lead = turnstream.Agent(name="default", model=ScriptedModel(then=hand_over), subagents=["helper"])
    helper = turnstream.Agent(name="helper", model=ScriptedModel(then=think_for_a_second))
    times_s = []
    with (
        tempfile.TemporaryDirectory(prefix="turnstream-benchmark-") as folder,
        NatsServer(Path(folder), "jetstream { sync_interval: always }") as server,
    ):
        async with turnstream.serve([lead, helper], nats=server.url) as client:
            for _ in range(rounds):
                session, began = await client.create_session(), time.perf_counter()
                assert (await session.run("Go.")).text == str(CHILDREN)
                times_s.append(time.perf_counter() - began)
    print(f"from the prompt to the parent's answer: {median(times_s):.2f} s ({min(times_s):.2f} to {max(times_s):.2f})")
