"""What a run asks of JetStream, counted by a subscriber to every subject."""

from collections import Counter

from tests.benchmarks.rig import DEPLOYMENTS, NAMESPACE, model_process, rig
from tests.benchmarks.speed import TEXT_PROMPT, TOOL_PROMPT, timed_run

RUNS = 100
_WRITTEN = {"log", "turns", "fanout", "events", "line", "catalog", "index", "registry", "blobs", "due", "reminders"}


def kind_of(message):
    """A write or a removal waits for the disk, and a read does not. None for what is no request to JetStream."""
    match message.subject.split("."):
        case ["$JS", "API", "STREAM", "MSG", call, stream]:
            stream = stream.split("_")[1].lower()
            return ("reads", stream) if call == "GET" else ("writes", f"{stream} removal")
        case ["$JS", "API", "STREAM", "INFO", stream]:
            return "reads", stream.split("_")[1].lower()
        case [namespace, stream, table, *_] if namespace == NAMESPACE and stream in _WRITTEN and message.reply:
            if message.reply.startswith("$JS.ACK."):
                return None  # A work item on its way to a worker.
            return "writes", table if stream in ("catalog", "line") else stream
    return None


async def count(system, prompt):
    counts = Counter()

    async def hear(message):
        if kind := kind_of(message):
            counts[kind] += 1

    for _ in range(5):
        await timed_run(system, prompt, prompt)
    subscription = await system.api.nc.subscribe(">", cb=hear)
    for _ in range(RUNS):
        await timed_run(system, prompt, prompt)
    await subscription.drain()
    return counts


async def main(rounds):
    with model_process("--no-record") as model_url:
        for name, options in DEPLOYMENTS.items():
            async with rig(model_url, **options) as system:
                for run, prompt in (("text", TEXT_PROMPT), ("tool", TOOL_PROMPT)):
                    counts = await count(system, prompt)
                    for kind in ("writes", "reads"):
                        each = {what: n / RUNS for (its_kind, what), n in counts.most_common() if its_kind == kind}
                        shown = ", ".join(f"{what} {n:.1f}" for what, n in each.items() if n >= 0.05)
                        print(f"{name}, a {run} run: {sum(each.values()):.1f} {kind} ({shown})", flush=True)
