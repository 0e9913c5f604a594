"""Run benchmarks: python -m tests.benchmarks [NAME...]. `docs/performance.md` has the method and the figures."""

import argparse
import asyncio
import importlib

from tests.benchmarks.rig import DEPLOYMENTS

USUAL = [
    "speed",
    "round_trips",
    "streams",
    "startup",
    "sizes",
    "recording",
    "wake",
    "watchers",
    "children",
    "durable",
    "many_tools",
]
SLOW = ["files", "redact", "capacity", "search", "timers", "tenants", "inspector", "many_users", "rehearsal"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"{', '.join(USUAL + SLOW)} (default: all but the last {len(SLOW)})"
)
parser.add_argument("--rounds", type=int, default=5, help="how often to repeat a short workload")
parser.add_argument(
    "--deployment",
    choices=DEPLOYMENTS,
    default="plain",
    help="for speed: `tenants` gives each session a tenant with both limits, and `cluster` adds three servers",
)
options = parser.parse_args()
if unknown := set(options.names) - {*USUAL, *SLOW}:
    parser.error(f"there is no benchmark {min(unknown)}")
for name in options.names or USUAL:
    print(f"== {name}", flush=True)
    more = [options.deployment] if name == "speed" else []
    asyncio.run(importlib.import_module(f"tests.benchmarks.{name}").main(options.rounds, *more))
