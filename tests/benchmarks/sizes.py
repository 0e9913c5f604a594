"""The usual session length, tool result and answer, against ten times each. Linear growth is a ratio of 10 or less."""

from statistics import median

from tests.benchmarks.rig import model_process, rig
from tests.benchmarks.speed import timed_run


def report(what, usual_ms, tenfold_ms):
    print(f"{what}: {usual_ms:.1f} ms, then {tenfold_ms:.1f} ms, ratio {tenfold_ms / usual_ms:.1f}", flush=True)


async def in_new_sessions(system, prompt, words=50):
    """A session's first run makes its stream, so its second is the one that is timed."""
    times = []
    for index in range(7):
        await timed_run(system, f"{prompt}-{index}", words=words)
        times.append(await timed_run(system, f"{prompt}-{index}", prompt, words))
    return median(times)


async def main(_rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url) as system:
            times = []
            for _ in range(3_000):
                times.append(await timed_run(system, "long"))
                if len(times) == 300:
                    usual_bytes = system.stored_bytes("long")
            report("a run after 300 and 3,000 uncompacted runs", median(times[280:300]), median(times[-20:]))
            print(f"the stream after them: ratio {system.stored_bytes('long') / usual_bytes:.1f}")
            for size in 10_000, 500_000:
                pair = [await in_new_sessions(system, f'call fill {{"size":{size * scale}}}') for scale in (1, 10)]
                report(f"a tool result of {size:,} and {10 * size:,} bytes", *pair)
        async with rig(model_url) as system:
            for index in range(10):
                await timed_run(system, f"large-{index}", 'call fill {"size":1000000}')
            await system.until_fed()
            stored_mb = sum(file.stat().st_size for file in system.server.directory.rglob("*.blk")) / 1e6
            print(f"a tool result of 1 MB takes {stored_mb / 10:.2f} MB of disk, with the feed")
    answers = []
    for words in 1_000, 10_000:
        with model_process("--no-record", "--tokens", str(words)) as model_url:
            async with rig(model_url) as system:
                answers.append(await in_new_sessions(system, "Go on.", words))
    report("an answer of 1,000 and 10,000 words", *answers)
