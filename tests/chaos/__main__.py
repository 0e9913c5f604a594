"""Runs conversations on a three-node cluster, and then checks the invariants.

Meanwhile services and nodes are killed, frozen and cut off, event loops are blocked, and the store is put back from a
backup. The seed fixes the callers' choices and the draw of faults, but not the timing of real processes.
"""

import argparse
import asyncio
import json
import logging
import secrets
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos.planted import PLANTED
from tests.chaos.trial import Plan, run_trial
from tests.recovery.servers import cluster_server

SHOWN_VIOLATIONS = 20
REPORT = "report.json"
SIZES = {
    "runs": "a trial goes on until its conversations have had this many",
    "faults": "and until this many have struck, about one a second",
    "callers": "how many hold conversations at once",
    "errands": "how many callers use waits, timers and sub-agents at once",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the first trial")
    parser.add_argument("--trials", type=int, help="run this many, and print a line for each and a total")
    parser.add_argument("--jobs", type=int, default=1, help="how many trials to run at once (default: 1)")
    for name, meaning in SIZES.items():
        parser.add_argument(
            f"--{name}", type=int, default=getattr(Plan, name), help=f"{meaning} (default: %(default)s)"
        )
    parser.add_argument("--no-restore", action="store_true", help="leave out the backup and its restore")
    parser.add_argument(
        "--without", choices=PLANTED, nargs="+", default=[], help="remove safeguards; the trial must then fail"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave stores and logs")
    args = parser.parse_args()
    binary, version, objection = cluster_server()
    if objection:
        parser.error(objection)
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists. Name a new folder.")

    logging.getLogger("turnstream").setLevel(logging.ERROR)  # The callers lose their connection all the time.
    print(", without: ".join([f"Seed {args.seed}, nats-server {version}", *args.without]), flush=True)
    folder = (args.keep or Path(tempfile.mkdtemp(prefix="turnstream-chaos-"))).resolve()
    try:
        failed = asyncio.run(_until_terminated(_many(args, folder) if args.trials else _one(args, binary, folder)))
    except (KeyboardInterrupt, asyncio.CancelledError):
        return f"Interrupted. The stores and logs are in {folder}."
    if failed:
        print(f"The stores and logs are in {folder}.")
    elif not args.keep:
        shutil.rmtree(folder)
    return int(failed)


async def _until_terminated(job):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    return await job


async def _one(args, binary, folder):
    sizes = {name: getattr(args, name) for name in SIZES}
    plan = Plan(args.seed, **sizes, restore=not args.no_restore, without=tuple(args.without), binary=binary)
    began_at = time.monotonic()
    report = await run_trial(plan, folder, lambda text: print(text, flush=True))
    (folder / REPORT).write_text(json.dumps(vars(report)))
    _print_figures(report.figures)
    for violation in report.violations[:SHOWN_VIOLATIONS]:
        print(violation)
    print(f"{len(report.violations)} violations in {time.monotonic() - began_at:.0f} s, with seed {plan.seed}.")
    return bool(report.violations)


async def _many(args, folder):
    """Each trial is a process of its own, so that they share nothing but the machine."""
    flags = [f"--{name}={getattr(args, name)}" for name in SIZES]
    flags += ["--no-restore"] * args.no_restore + ["--without", *args.without] * bool(args.without)
    slots, total, failed = asyncio.Semaphore(args.jobs), Counter(), []

    async def trial(seed):
        async with slots:
            began_at, own = time.monotonic(), folder / str(seed)
            figures, violations = await _in_process(own, f"--seed={seed}", *flags)
        total.update(figures)
        counts = ", ".join(f"{figures[name]:,} {name}" for name in ("faults", "runs settled", "takeovers", "errands"))
        verdict = (
            f"{len(violations)} VIOLATIONS, first: {' '.join(violations[0].split())[:300]}" if violations else "clean"
        )
        print(f"Seed {seed}: {counts}, {time.monotonic() - began_at:.0f} s: {verdict}", flush=True)
        if violations:
            failed.append(seed)
        elif not args.keep:
            shutil.rmtree(own)

    async with asyncio.TaskGroup() as trials:
        for seed in range(args.seed, args.seed + args.trials):
            trials.create_task(trial(seed))
    _print_figures(total)
    print(f"{args.trials - len(failed)} of {args.trials} trials were clean.")
    return bool(failed)


async def _in_process(folder, *flags):
    command = [sys.executable, "-m", "tests.chaos", f"--keep={folder}", *flags]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
    try:
        await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()
    if not (folder / REPORT).exists():
        return Counter(), [f"the trial ended with status {process.returncode}, and no report"]
    report = json.loads((folder / REPORT).read_text())
    return Counter(report["figures"]), report["violations"]


def _print_figures(figures):
    for name, figure in figures.items():
        print(f"{name:40}{figure:>9,}")


if __name__ == "__main__":
    sys.exit(main())
