"""The process that runs the release: `python -m tests.side_by_side.host NATS_URL`.

It starts services and client programs on request, in any namespace, so that the tests of a module can share it.
It ends when its standard input closes.
"""

import asyncio
import json
import logging
import sys
import traceback
from contextlib import AsyncExitStack

import nats

import turnstream
from tests.side_by_side import programs
from tests.side_by_side.agents import agent
from turnstream.testing import MovableClock


class Host:
    def __init__(self, url):
        self._url = url
        self._running = {}

    async def location(self):
        return turnstream.__file__

    async def start(self, name, namespace, services, agents, http, ahead_s, storage):
        clock = MovableClock()
        clock.advance(ahead_s)
        self._running[name] = stack = AsyncExitStack()
        await stack.enter_async_context(
            turnstream.serve(
                list(map(agent, agents)),
                nats=self._url,
                namespace=namespace,
                only=services,
                http=http,
                clock=clock,
                storage=turnstream.Storage(**storage),
                workers=turnstream.Workers(drain_s=0),
            )
        )

    async def stop(self, name):
        await self._running.pop(name).aclose()

    async def run(self, namespace, program, args):
        async with turnstream.connect(self._url, namespace=namespace, retry_for_s=5) as client:
            return await getattr(programs, program)(client, *args)


async def main(url):
    logging.basicConfig()
    host, nc, tasks = Host(url), await nats.connect(url), set()

    async def answer(message):
        try:
            reply = {"result": await getattr(host, message.subject.split(".")[1])(**json.loads(message.data))}
        except Exception:
            reply = {"traceback": traceback.format_exc()}
        await message.respond(json.dumps(reply).encode())

    async def take(message):
        tasks.add(task := asyncio.create_task(answer(message)))
        task.add_done_callback(tasks.discard)

    await nc.subscribe("release-host.*", cb=take)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
