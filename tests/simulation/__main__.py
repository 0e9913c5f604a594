"""Run many seeds, or replay one: `python -m tests.simulation --help`."""

import argparse
import gc
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

from tests.simulation.every_write import every_write
from tests.simulation.stories import STORIES
from tests.simulation.world import CRASHES, Crash, replay_command, simulate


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
    gc.freeze()  # Each run ends with a collection, which need not go through all that was imported.

    seeds = range(options.seed, options.seed + options.seeds)
    counts, held = Counter(), Counter()

    def report(seed, crash, outcome):
        counts.update(outcome.counts)
        held[not outcome.violations] += 1
        if outcome.violations:
            print(f"FAILED. Replay: {replay_command(seed, crash)}", *outcome.violations[:5], sep="\n  ", flush=True)

    if options.every_write:
        for seed, story in product(seeds, options.story):
            every_write(seed, story, options.fault, options.jobs, partial(report, seed))
            print(f"Seed {seed}, {story}: done. So far, {held[True]:,} of {held.total():,} runs held.", flush=True)
    else:
        chosen = [Crash(options.write, fault, story) for story in options.story for fault in options.fault]
        runs = list(product(seeds, [None] if options.write is None else chosen))
        with ProcessPoolExecutor(options.jobs) as pool:
            traces = [print if options.trace else None] * len(runs)
            outcomes = (pool.map if options.jobs > 1 else map)(simulate, *zip(*runs, strict=True), traces)
            for run, outcome in zip(runs, outcomes, strict=True):
                report(*run, outcome)
    for name, count in sorted(counts.items()):
        print(f"{count:>11,}  {name}")
    print(f"{held[True]:,} of {held.total():,} runs held every invariant.")
    return 1 if held[False] else 0


if __name__ == "__main__":
    sys.exit(main())
