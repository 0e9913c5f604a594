"""`turnstream rehearse` over 10,000 answers, with a model that has no delay. The bounds are 60 s and 300 MB."""

import asyncio
import json
import os
import subprocess
import sys
import time

from tests.benchmarks.rig import NAMESPACE, model_process, rig
from tests.benchmarks.speed import TOOL_PROMPT, timed_run
from tests.support.stack import ROOT

WORDS = 10
RUNS_BY_SESSION = [250, *[10] * 475]
ANSWERS = 2 * sum(RUNS_BY_SESSION)  # Each run calls a tool.


async def fill(system):
    sessions = enumerate(RUNS_BY_SESSION)

    async def talk():
        for name, runs in sessions:
            for _ in range(runs):
                await timed_run(system, str(name), TOOL_PROMPT, WORDS)

    await asyncio.gather(*(talk() for _ in range(16)))


def rehearse(url, config):
    """The report, and what the command's process used."""
    command = [sys.executable, "-m", "turnstream", "rehearse", "--json", "--config", config]
    command += ["--nats", url, "--namespace", NAMESPACE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        return json.loads(process.stdout.read()), os.wait4(process.pid, 0)[2]


async def main(_rounds):
    with model_process("--no-record", "--tokens", str(WORDS)) as model_url:
        async with rig(model_url, fsync=False) as system:
            await fill(system)
            began = time.perf_counter()
            config = system.service.log.with_name("turnstream.toml")
            report, used = await asyncio.to_thread(rehearse, system.server.url, config)
            seconds, peak_mb = time.perf_counter() - began, used.ru_maxrss / 1e3
    print(
        f"{report['same']:,} of {report['answers']:,} answers the same, in {seconds:.0f} s, "
        f"with {used.ru_utime + used.ru_stime:.0f} s of CPU and at most {peak_mb:.0f} MB",
        flush=True,
    )
    assert report["same"] == ANSWERS and seconds < 60 and peak_mb < 300
