"""Run many seeds, or replay one: `python -m tests.simulation --help`."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.stories import STORIES
from tests.simulation.world import CRASHES, Crash, crashes, replay_command, simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Simulate the services.")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--every-write", action="store_true", help="run fixed scenarios with a fault at each write")
    parser.add_argument("--write", type=int, help="run a fixed scenario with a fault at this write")
    parser.add_argument("--fault", choices=CRASHES, nargs="+", default=list(CRASHES), help="default: each")
    parser.add_argument("--story", choices=STORIES, nargs="+", default=list(STORIES), help="default: each")
    parser.add_argument("--trace", action="store_true", help="print every message")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use (default: 1)")
    options = parser.parse_args()

    seeds = range(options.seed, options.seed + options.seeds)
    if options.every_write:
        runs = [
            (seed, crash) for seed in seeds for story in options.story for crash in crashes(seed, story, options.fault)
        ]
    elif options.write is None:
        runs = [(seed, None) for seed in seeds]
    else:
        chosen = [Crash(options.write, fault, story) for story in options.story for fault in options.fault]
        runs = [(seed, crash) for seed in seeds for crash in chosen]
    counts, failures = Counter(), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        traces = [print if options.trace else None] * len(runs)
        outcomes = (pool.map if options.jobs > 1 else map)(simulate, *zip(*runs, strict=True), traces)
        for run, outcome in zip(runs, outcomes, strict=True):
            counts += outcome.counts
            if outcome.violations:
                failures += 1
                print(f"FAILED. Replay: {replay_command(*run)}", *outcome.violations[:5], sep="\n  ", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>11,}  {name}")
    print(f"{len(runs) - failures:,} of {len(runs):,} runs held every invariant.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
