"""A worker is killed in the middle of a run, and the run ends all the same. `scripts/demo` runs this."""

import asyncio
import os
import sys
import tempfile

import turnstream
from turnstream import Agent, ToolContext, events


async def add(a: int, b: int, ctx: ToolContext) -> int:
    """Add two numbers, slowly."""
    await ctx.progress(str(os.getpid()))
    await asyncio.sleep(1)
    return a + b


agent = Agent(name="default", model="demo", tools=[add])


async def work(folder: str) -> None:
    async with turnstream.serve([agent], data=folder, only=["turns"]):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # Until the demo ends.


async def main(folder: str) -> None:
    async with turnstream.serve([agent], data=folder, only=["api", "fanout"]) as client:
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        started = [await asyncio.create_subprocess_exec(sys.executable, __file__, folder, **pipes) for _ in range(2)]
        workers = {worker.pid: worker for worker in started if await worker.stdout.readline()}
        print(f"Two workers are running: processes {' and '.join(map(str, workers))}.")

        session = await client.create_session()
        async for event in session.stream("What is 2 + 3?"):
            match event:
                case events.InputAccepted():
                    print(f"Prompt: {event.message.text}")
                case events.ToolExecutionUpdate():
                    pid = int(event.partial_result.text)
                    print(f"Process {pid} is in the middle of the tool {event.tool_name}.")
                    if len(workers) == 2:
                        print(f"kill -9 {pid}")
                        workers.pop(pid).kill()
                case events.RunResumed():
                    print("The other worker has noticed, and goes on from the log.")
                case events.InputFinished():
                    print(f"Answer: {event.text}")
        for worker in started:
            worker.stdin.close()
            await worker.wait()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    if len(sys.argv) == 2:
        asyncio.run(work(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(main(scratch))
