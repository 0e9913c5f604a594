"""Measures how long after a worker is killed or frozen its tool call is running on another worker.

Run it with `python -m tests.recovery.takeover`. It fails if a takeover is slower than promised.
"""

import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.recovery.deployment import deployed
from tests.support.nats import NatsServer
from turnstream.scheduling.consumer import RENEW_S

PROMISED_S = 6
SAMPLES = 6


async def takeover_s(url, folder, strike, delay_s):
    folder.mkdir()
    async with deployed(url, folder.name, folder) as site:
        await site.run_here("api", "fanout")
        await site.start("turns", "turns")
        victim = await site.begin(await site.session(), "gated")
        await asyncio.sleep(delay_s)
        victim.signal(strike)
        struck_at = time.monotonic()
        await site.executed("gated", times=2)
        return time.monotonic() - struck_at


async def main(folder):
    slowest_s = 0
    with NatsServer(folder / "nats") as server:
        for strike in (signal.SIGKILL, signal.SIGSTOP):
            # The strikes are spread over the lease's renewals and the pulls.
            times_s = [
                await takeover_s(server.url, folder / f"{strike.name.lower()}-{n}", strike, 2.5 * RENEW_S * n / SAMPLES)
                for n in range(SAMPLES)
            ]
            print(f"{strike.name}: {min(times_s):.2f} to {max(times_s):.2f} s, median {median(times_s):.2f} s")
            slowest_s = max(slowest_s, *times_s)
    return f"A takeover took more than {PROMISED_S} s." if slowest_s > PROMISED_S else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="turnstream-takeover-") as scratch:
        sys.exit(asyncio.run(main(Path(scratch))))
