"""Runs conversations on a three-node cluster while its processes are killed and frozen, then checks the invariants.

The seed fixes the callers' choices and the draw of faults, but not the timing of real processes.
"""

import argparse
import asyncio
import logging
import secrets
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.trial import Plan, run_trial
from tests.recovery.servers import cluster_server

SHOWN_VIOLATIONS = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--runs", type=int, default=Plan.runs, help="at least this many (default: %(default)s)")
    parser.add_argument("--faults", type=int, default=Plan.faults, help="at least this many (default: %(default)s)")
    parser.add_argument("--without-fence", action="store_true", help="let superseded workers write; this must fail")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave stores and logs")
    args = parser.parse_args()
    binary, version, objection = cluster_server()
    if objection:
        parser.error(objection)
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists. Name a new folder.")

    logging.getLogger("turnstream").setLevel(logging.ERROR)  # The callers lose their connection all the time.
    plan = Plan(args.seed, args.runs, args.faults, fence=not args.without_fence, binary=binary)
    print(f"Seed {plan.seed}, nats-server {version}, {'with' if plan.fence else 'without'} the fence.", flush=True)
    began_at = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="turnstream-chaos-") as scratch:
        try:
            report = asyncio.run(_until_terminated(plan, (args.keep or Path(scratch)).resolve()))
        except (KeyboardInterrupt, asyncio.CancelledError):
            return "Interrupted."

    for name, figure in report.figures.items():
        print(f"{name:32}{figure:>9,}")
    for violation in report.violations[:SHOWN_VIOLATIONS]:
        print(violation)
    print(f"{len(report.violations)} violations in {time.monotonic() - began_at:.0f} s, with seed {plan.seed}.")
    return 1 if report.violations else 0


async def _until_terminated(plan, folder):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    return await run_trial(plan, folder, lambda text: print(text, flush=True))


if __name__ == "__main__":
    sys.exit(main())
