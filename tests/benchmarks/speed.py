"""Time per run, runs per second and growth, in turn with the peer. The model has no delay, so it is all overhead."""

import asyncio
import importlib.util
import time
from functools import partial
from statistics import median

import psutil

from tests.benchmarks.rig import DEPLOYMENTS, model_process, rig

TEXT_PROMPT = "Tell me something."
TOOL_PROMPT = 'call add {"a":1,"b":2}'


async def timed_run(system, name, prompt=TEXT_PROMPT, words=50):
    """Milliseconds to the end of the run, whose answer is checked."""
    began = time.perf_counter()
    async with asyncio.timeout(120):
        deltas = [delta async for delta in system.run(name, prompt)]
    elapsed_ms = (time.perf_counter() - began) * 1000
    assert "".join(deltas).split() == [f"word{index}" for index in range(words)], "the answer is wrong"
    return elapsed_ms


async def latency_ms(system):
    return median([await timed_run(system, "latency") for _ in range(30)])


async def runs_per_s(system):
    async def six_runs(name):
        for _ in range(6):
            await timed_run(system, name, TOOL_PROMPT)

    began = time.perf_counter()
    await asyncio.gather(*(six_runs(f"throughput-{index}") for index in range(50)))
    return 300 / (time.perf_counter() - began)


async def cpu_us_per_token(system):
    """100 sessions each stream 300 words at 50 a second. It counts every process but the model's."""

    async def paced(index):
        await asyncio.sleep(index / 100)
        await timed_run(system, f"paced-{index}", words=300)

    def cpu_s():
        ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(one.cpu_times()[:2]) for one in ours if "tests.support.model_server" not in one.cmdline())

    before = cpu_s()
    await asyncio.gather(*map(paced, range(100)))
    return (cpu_s() - before) * 1e6 / (100 * 300)


async def slowdown(system):
    times = [await timed_run(system, "growth") for _ in range(300)]
    return median(times[-20:]) / median(times[:20])


async def main(rounds, deployment="plain"):
    systems = {"turnstream": partial(rig, **DEPLOYMENTS[deployment])}
    if importlib.util.find_spec("agents"):
        from tests.benchmarks.peer import peer

        systems["peer"] = peer
    else:
        print("The peer is left out. To compare with it: pip install -e '.[peer]'")
    paced = ["--tokens", "300", "--delay", "0.02"]
    for workload, prompt, flags in (
        (latency_ms, TEXT_PROMPT, []),
        (runs_per_s, TOOL_PROMPT, []),
        (cpu_us_per_token, TEXT_PROMPT, paced),
        (slowdown, TEXT_PROMPT, []),
    ):
        with model_process("--no-record", *flags) as model_url:
            results = {name: [] for name in systems}
            for _ in range(rounds):
                for name, start in systems.items():
                    async with start(model_url) as system:
                        for _ in range(1 if flags else 5):
                            await timed_run(system, "warm", prompt, words=300 if flags else 50)
                        results[name].append(await workload(system))
                        if workload is slowdown and name == "turnstream":
                            stored_bytes = system.stored_bytes("growth")
            shown = [f"{name} {median(got):.2f} ({min(got):.2f} to {max(got):.2f})" for name, got in results.items()]
            if "peer" in results:
                shown.append(f"ratio {median(results['turnstream']) / median(results['peer']):.2f}")
            print(f"{workload.__name__}: {', '.join(shown)}", flush=True)
    print(f"stored after 300 runs: {stored_bytes / 1000:.0f} kB")
