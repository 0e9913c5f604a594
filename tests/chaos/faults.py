"""What is done to the processes."""

import asyncio
import math
import time
from collections import Counter, defaultdict

from tests.chaos.processes import frozen
from tests.support.waiting import until

WEIGHTS = {"api": 2, "turns": 4, "compaction": 1, "fanout": 1, "nats": 4}
CALM_S = 4
"""Between two faults of the cluster, which would otherwise spend most of its time in elections."""
RECOVERY_S = 120
SETTLING_MS = 10_000
"""How long after a fault a worker may still be taken for dead."""


def now_ms():
    return time.time_ns() // 10**6


class Forgotten:
    """The time from a backup to its restore. Whatever was written in it is lost, though it was acknowledged."""

    def __init__(self):
        self.from_ms = self.until_ms = math.inf

    def overlaps(self, from_ms, until_ms):
        return self.from_ms <= until_ms and from_ms <= self.until_ms and self.from_ms < math.inf


class Faults:
    """Strikes several processes at a time, but leaves each service a replica, and the cluster a majority."""

    def __init__(self, plan, random, replicas, cluster, nc, folder):
        self._plan, self._random, self._cluster, self._nc, self._log = plan, random, cluster, nc, folder / "faults.log"
        self._healthy = defaultdict(list, nats=list(cluster.servers))
        for replica in replicas:
            self._healthy[replica.service].append(replica)
        self._restore_after = random.uniform(0.2, 0.6) * plan.faults if plan.restore else math.inf
        self.counts, self.forgotten = Counter(), Forgotten()
        self._upsets = []

    def is_calm(self, at_ms):
        """Whether every worker could then reach every other."""
        return not any(from_ms <= at_ms <= until_ms + SETTLING_MS for from_ms, until_ms in self._upsets)

    async def _upsetting(self, kind, fault):
        upset = [now_ms(), math.inf]
        if kind in ("turns", "nats"):
            self._upsets.append(upset)
        await fault
        upset[1] = now_ms()

    async def strike_until(self, done, behind):
        """Faults keep pace with the load, so that a slow machine gets no more of them than a fast one."""
        random, healthy = self._random, self._healthy
        async with asyncio.TaskGroup() as strikes:
            while not done():
                await asyncio.sleep(random.uniform(0, 2 * self._plan.interval_s))
                kinds = [kind for kind, up in healthy.items() if len(up) > (2 if kind == "nats" else 1)]
                if self.counts.total() >= self._restore_after and self._all_nodes_are_up():
                    self._restore_after, healthy["nats"] = math.inf, []
                    strikes.create_task(self._upsetting("nats", self._back_up_and_restore()))
                elif kinds and behind():
                    [kind] = random.choices(kinds, [WEIGHTS[kind] for kind in kinds])
                    victim = healthy[kind].pop(random.randrange(len(healthy[kind])))
                    strikes.create_task(self._upsetting(kind, self._strike(kind, victim)))

    def _all_nodes_are_up(self):
        return len(self._healthy["nats"]) == len(self._cluster.servers)

    async def _strike(self, kind, victim):
        random, is_node = self._random, kind == "nats"
        links = self._cluster.links_of(victim) if is_node else [victim.link] if victim.link else []
        how = random.choice(["killed", "frozen", *([] if is_node else ["blocked"]), *(["cut off"] if links else [])])
        seconds = self._plan.longest_fault_s * random.uniform(*((0, 0.3) if how == "killed" else (0.1, 1)))
        if how == "cut off" and is_node:
            # Long enough for the others to elect a leader while this one still serves. It may keep one link.
            links, seconds = random.sample(links, random.choice((1, 2, 2))), 1.5 * seconds
        self.counts[kind, how] += 1
        self._note(f"{victim.log}: {victim.pid} {how} for {seconds:.1f} s")
        if how == "killed":
            victim.kill()
            await asyncio.sleep(seconds)
            victim.start()
        elif how == "blocked":
            victim.block(seconds)
            await asyncio.sleep(seconds)
        else:
            with frozen(*([victim] if how == "frozen" else links)):
                await asyncio.sleep(seconds)
        if is_node:
            await self._until_whole(f"a node was {how}")
        else:
            await until(victim.is_ready, what=f"{kind} to recover from being {how}", timeout_s=RECOVERY_S)
        self._healthy[kind].append(victim)

    async def _back_up_and_restore(self):
        """The services stay up throughout, with whatever they have cached."""
        self._note("backup")
        self.forgotten.from_ms = now_ms()
        self._cluster.back_up()
        await self._until_whole("a backup")
        await asyncio.sleep(self._random.uniform(0.3, 1) * self._plan.longest_fault_s)
        self._note("restore")
        self.counts["nats", "restored"] += 1
        self._cluster.restore()
        self.forgotten.until_ms = now_ms()
        await self._until_whole("a restore")
        self._healthy["nats"] = list(self._cluster.servers)

    async def _until_whole(self, after):
        async def is_whole():
            await asyncio.sleep(1)
            return await self._cluster.is_whole(self._nc)

        await until(is_whole, what=f"the cluster to recover after {after}", timeout_s=RECOVERY_S)
        await asyncio.sleep(CALM_S if self._cluster.links else 0)

    def _note(self, text):
        with self._log.open("a") as log:
            print(time.strftime("%X"), text, file=log)
