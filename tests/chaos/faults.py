"""The processes, and what is done to them."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import nats.errors

from tests.store import raw
from tests.support.stack import ROOT
from tests.support.waiting import until

REPLICAS = {"api": 2, "turns": 3, "compaction": 2, "fanout": 2}
WEIGHTS = {"api": 2, "turns": 4, "compaction": 1, "fanout": 1, "nats": 2}
CALM_S = 10
"""Between two faults of the cluster, which would otherwise spend most of its time in elections."""
RECOVERY_S = 120


class Replica:
    def __init__(self, service, number, folder, flags):
        self.service, self.name = service, f"{service}-{number}"
        self.log, self._ready = folder / f"{self.name}.log", folder / f"{self.name}.ready"
        self._command = [sys.executable, "-m", "tests.chaos.service", service, "--ready", self._ready, *flags]
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        self._ready.unlink(missing_ok=True)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def is_ready(self):
        if self.process.poll() is not None:
            raise AssertionError(f"{self.name} ended by itself:\n{self.log.read_text()[-1_500:]}")
        return self._ready.exists()


class Faults:
    """Strikes several processes at a time, but leaves each service a replica, and the cluster a majority."""

    def __init__(self, random, replicas, nodes, nc, folder):
        self._random, self._nc, self._log = random, nc, folder / "faults.log"
        self._healthy = {name: [one for one in replicas if one.service == name] for name in REPLICAS}
        self._healthy["nats"] = list(nodes)
        self.counts = Counter()

    async def strike_until(self, done, behind, interval_s, longest_s):
        """Faults keep pace with the load, so that a slow machine gets no more of them than a fast one."""
        async with asyncio.TaskGroup() as strikes:
            while not done():
                await asyncio.sleep(self._random.uniform(0, 2 * interval_s))
                kinds = [kind for kind, up in self._healthy.items() if len(up) > (2 if kind == "nats" else 1)]
                if kinds and behind():
                    [kind] = self._random.choices(kinds, [WEIGHTS[kind] for kind in kinds])
                    victim = self._healthy[kind].pop(self._random.randrange(len(self._healthy[kind])))
                    how = self._random.choice(["killed", "frozen"])
                    self.counts[kind, how] += 1
                    seconds = longest_s * self._random.uniform(*((0.1, 1) if how == "frozen" else (0, 0.3)))
                    strikes.create_task(self._strike(kind, victim, how, seconds))

    async def _strike(self, kind, victim, how, seconds):
        with self._log.open("a") as log:
            print(time.strftime("%X"), f"{victim.log}: {victim.pid} {how} for {seconds:.1f} s", file=log)
        if how == "frozen":
            os.kill(victim.pid, signal.SIGSTOP)
            try:
                await asyncio.sleep(seconds)
            finally:
                os.kill(victim.pid, signal.SIGCONT)
        else:
            victim.kill()
            await asyncio.sleep(seconds)
            victim.start()
        recovered = self._cluster_is_whole if kind == "nats" else victim.is_ready
        await until(recovered, what=f"{kind} to recover from being {how}", timeout_s=RECOVERY_S)
        await asyncio.sleep(CALM_S if kind == "nats" else 0)
        self._healthy[kind].append(victim)

    async def _cluster_is_whole(self):
        """Whether each shared stream has a leader, and followers that have caught up."""
        await asyncio.sleep(1)
        try:
            listed = await raw.api(self._nc, "STREAM.LIST")
        except (nats.errors.Error, raw.Refusal):
            return False
        groups = [one.get("cluster", {}) for one in listed["streams"] or [] if "_LOG_" not in one["config"]["name"]]
        return (
            groups
            and not any("_LOG_" not in name for name in listed.get("missing", []))
            and all(group.get("leader") and all(one["current"] for one in group["replicas"]) for group in groups)
        )
