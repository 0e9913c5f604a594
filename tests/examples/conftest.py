import asyncio
import os
import sys
from pathlib import Path

import pytest

from tests.support.nats import NatsServer

EXAMPLES = Path(__file__).parents[2] / "examples"


class Programs:
    """Python processes in the examples' folder, which find `server` as a user's would."""

    def __init__(self, server):
        self.server = server
        self.started = []

    async def start(self, *arguments):
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *map(str, arguments),
            cwd=EXAMPLES,
            env=os.environ | {"TURNSTREAM_NATS": self.server.url},
            stdout=asyncio.subprocess.PIPE,
        )
        self.started.append(process)
        return process

    async def run(self, *arguments):
        process = await self.start(*arguments)
        output, _ = await asyncio.wait_for(process.communicate(), 60)
        assert process.returncode == 0
        return output.decode()

    async def next_line(self, process):
        return (await asyncio.wait_for(process.stdout.readline(), 60)).decode()

    async def kill(self, *processes):
        for process in processes:
            if process.returncode is None:
                process.kill()
                await process.wait()


@pytest.fixture
async def programs(tmp_path):
    # A server of their own, since the examples use the default namespace.
    with NatsServer(tmp_path / "nats") as server:
        programs = Programs(server)
        yield programs
        await programs.kill(*programs.started)
