"""Run benchmarks: python -m tests.benchmarks [NAME...]. `docs/performance.md` has the method and the figures."""

import argparse
import asyncio
import importlib

USUAL = ["speed", "streams", "startup", "sizes", "recording", "wake", "watchers", "children"]
SLOW = ["capacity", "search", "timers", "tenants", "inspector"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"{', '.join(USUAL + SLOW)} (default: all but the last {len(SLOW)})"
)
parser.add_argument("--rounds", type=int, default=5, help="how often to repeat a short workload")
options = parser.parse_args()
if unknown := set(options.names) - {*USUAL, *SLOW}:
    parser.error(f"there is no benchmark {min(unknown)}")
for name in options.names or USUAL:
    print(f"== {name}", flush=True)
    asyncio.run(importlib.import_module(f"tests.benchmarks.{name}").main(options.rounds))
