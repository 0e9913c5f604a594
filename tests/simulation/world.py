"""One simulated deployment: its processes, the faults that befall them, and the course of a run."""

import asyncio
import gc
import logging
import math
import random
import secrets
import sys
import time
import traceback
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from tests.simulation import audit, workload
from tests.simulation.agent import CALLS, DEFAULT, DURABLE, FILING, HELPERS, HOOKED, LASTING_CALLS
from tests.simulation.history import History
from tests.simulation.jetstream import EPOCH_S, FLAVOURS
from tests.simulation.loop import PROCESS, Process, VirtualLoop
from tests.simulation.network import Connection, Faults, Network
from tests.simulation.stories import STORIES
from turnstream.agents import Config, Storage, Tenants, Workers
from turnstream.bus.core import NoAnswer
from turnstream.protocol.errors import CommandError
from turnstream.runtime import SERVICES, running

STORM_S = 25
FROZEN_IN_STORY_S = 45
STALL_S = 4
"""Longer than a request waits, so the write is sent again while its first copy is still on its way."""
DEPOSED_S = 10
RESTART_S = (0.1, 1, 6)
FREEZE_S = (0.5, 3, 7, 15, 45)
LAYOUTS = (
    [SERVICES],
    [SERVICES, SERVICES],
    [SERVICES, SERVICES, SERVICES],
    [("api", "fanout"), ("api", "fanout"), ("turns", "compaction"), ("turns",)],
)
CHANCES = {
    "deaths before a write": 0.003,
    "deaths after a write": 0.003,
    "freezes before a write": 0.004,
    "writes replicated slowly": 0.004,
    "leaders deposed before a write": 0.004,
    "writes stored and refused": 0.004,
    "sends lost": 0.004,
    "sends late": 0.004,
    "deliveries lost": 0.004,
    "deliveries late": 0.004,
    "work items repeated": 0.2,
    "requests sent twice at once": 0.25,
    "new streams with no leader": 0.1,
    # These have their chance twice a second.
    "deaths": 0.03,
    "freezes": 0.03,
    "blocked event loops": 0.03,
    "graceful stops": 0.04,
    "disconnections": 0.02,
    "partitions": 0.03,
    "leader elections": 0.04,
    "full stores": 0.01,
    "restores": 0.03,
}
CRASHES = {
    "die-before": "deaths before a write",
    "die-after": "deaths after a write",
    "freeze": "freezes before a write",
    "stall": "writes replicated slowly",
    "depose": "leaders deposed before a write",
    "refuse": "writes stored and refused",
}
_ONLY_ON_STREAMS = ("stall", "depose", "refuse")
"""These befall a publish to a stream, and only in a cluster."""


class Crash(NamedTuple):
    """The one fault of a fixed scenario: the number of a write, a key of `CRASHES`, and one of `STORIES`.

    In place of a number, bytes stand for the first write that holds them. Write 0 means no fault. Any other
    fault has to strike, or the run fails.
    """

    write: int | bytes
    how: str
    story: str = "life"


class Outcome(NamedTuple):
    violations: list
    counts: Counter
    digest: int
    stream_writes: list
    """The numbers of the writes that were publishes to a stream, and no calls to the API."""


class Host(Process):
    """A process that runs services."""

    def __init__(self, world, only):
        super().__init__(world.loop, f"host{len(world.hosts)}", skew_s=world.rng.uniform(-0.2, 0.2))
        self.world, self.only, self.store = world, only, None
        self.connection = Connection(world.network, self, world.around_write)
        self.stand_in = Process(world.loop, f"{self.name}-stand-in")
        self.asked_to_stop = asyncio.Event()
        world.hosts.append(self)
        self.spawn(self._run())

    async def _run(self):
        try:
            async with running(self.world.config, self.connection, only=self.only) as services:
                self.store, self.process_id = services.store, services.claims.process
                await self.asked_to_stop.wait()
                self.store = None
                self.troubles.append((self.loop.now, math.inf))
        except (CommandError, NoAnswer):
            self.world.faults.counts["starts that failed"] += 1
        except Exception:
            self.world.violations.append(traceback.format_exc())
            self.world.restarts = False
        self.die()

    def die(self):
        if not self.dead:
            self.world.network.note(f"{self.name} DIES")
            self.halted = self.dead = self.stand_in.halted = self.stand_in.dead = True
            self.troubles.append((self.loop.now, math.inf))
            self.world.network.later(self.world.rng.choice(RESTART_S), self.world.replace, self)

    def freeze(self, seconds):
        if not self.halted:
            self.world.network.note(f"{self.name} FREEZES for {seconds} s")
            self.halted = self.stand_in.halted = True
            self.troubles.append((self.loop.now, self.loop.now + seconds))
            self.world.network.later(seconds, lambda: self.dead or self.resume())

    def block(self, seconds):
        """Only its event loop stops. That is not one of its `troubles`, so it must keep its claims."""
        self.world.network.note(f"{self.name} IS BLOCKED for {seconds} s")
        self.halted = True
        self.world.blocks.append((self.loop.now, self.loop.now + seconds))
        self.world.network.later(seconds, lambda: self.dead or self.resume())

    def resume(self):
        super().resume()
        self.stand_in.resume()


@asynccontextmanager
async def _stand_in(nc, subject, answer):
    """In place of the thread that answers for a blocked worker, since the simulation has no threads."""
    host = nc.process

    async def on_request(message):
        if nc.is_connected and (reply := answer(message.data)):
            await message.respond(reply)

    host.stand_in.spawn(Connection(nc.network, host.stand_in).subscribe(subject, cb=on_request))
    yield


class World:
    def __init__(self, seed, crash, trace):
        self.rng = rng = random.Random(seed)
        self.crash, self.scripted = crash, crash is not None
        self.loop, self.faults = VirtualLoop(), Faults(rng)
        max_payload = rng.choice((2**20, 4_096 + 3_000))
        self.network = Network(self.loop, self.faults, rng.choice(FLAVOURS), max_payload, trace)
        self.server, self.history = self.network.server, History(self.loop)
        self.server.on_stored = self._stored
        self.hosts, self.requests, self.waiters, self.effects, self.violations = [], [], [], [], []
        self.stream_writes, self.before_write = [], None
        self.forgotten = None  # When a backup was made, and when it is put back.
        self.hooks_fired, self.restarts, self.blocks = Counter(), True, []
        # Waits, timers and sub-agents raise a session's format, so some seeds go without.
        self.lasting = rng.random() < 0.7
        self.replays, self.file_reads = [], []
        self.has_files, has_durable = seed % 5 in (0, 2), seed % 5 in (2, 3)
        self.special_agents = [FILING] * self.has_files + [DURABLE] * has_durable
        self.calls = CALLS + LASTING_CALLS * self.lasting
        storage = Storage(
            archive_after_s=1 if crash else rng.choice((0.3, 1, 4, 86_400)), max_live_sessions=rng.choice((1, 2, 3, 50))
        ).model_copy(update={"cache_mb": rng.choice((0.002, 0.05, 64))})
        workers = Workers(max_runs=rng.choice((2, 100)), drain_s=rng.choice((0, 0.2, 5)))
        self.has_tenants, self.redacts = seed % 2 == 1, seed % 3 == 2
        self.purges_feed = seed % 7 in (1, 3, 5)  # As for a very long session.
        tenants = Tenants(max_runs=(1, 2, None)[seed // 2 % 3])
        if crash and crash.story == "tenants":
            workers, tenants = workers.model_copy(update={"max_runs": 2}), Tenants(max_runs=(3, None)[seed % 2])
        agents = STORIES[crash.story].agents if crash else [DEFAULT, HOOKED, *HELPERS, *self.special_agents]
        self.config = Config.of(agents, storage=storage, workers=workers, tenants=tenants)

    async def run(self):
        for only in LAYOUTS[1] if self.crash else self.rng.choice(LAYOUTS):
            Host(self, only)
        self.outsider = await workload.Caller(self, "caller").open()
        await asyncio.sleep(1)
        if self.crash:
            callers = [STORIES[self.crash.story].tell(self.outsider)]
        else:
            # Each seed has only some of the faults, since one kind can hide what another would show.
            self.faults.chances = {
                fault: chance * self.rng.choice((0.3, 1, 3))
                for fault, chance in CHANCES.items()
                if self.rng.random() < 0.5
            }
            known = []
            callers = [(await workload.Caller(self, f"caller{n}").open()).improvise(known, STORM_S) for n in range(3)]
            if self.redacts:
                callers.append(self.outsider.redact_now_and_then(known, STORM_S))
        self.waiters += map(asyncio.create_task, callers)
        while not self.crash and self.loop.now < STORM_S:
            await asyncio.sleep(0.5)
            self._strike_at_random()
        self.faults.chances = {}
        self.network.note("FAULTS STOP")
        await audit.audit(self)

    def back_up_and_restore(self, after_s):
        """Copy the server's files now, and put them back later. The services stay up, with what they have cached."""
        backup, history = self.server.back_up(), self.history.copy()
        self.forgotten = self.loop.now, self.loop.now + after_s
        self.network.note("BACKUP")
        self.network.trouble(after_s)

        def restore():
            self.network.note("RESTORE")
            self.network.restarts += 1
            self.server.restore(backup)
            self.history = history
            for host in self.hosts:
                host.connection.cut(self.rng.choice((0.2, 0.2, 3)))

        self.network.later(after_s, restore)

    def may_be_forgotten(self, began, ended):
        return bool(self.forgotten) and began <= self.forgotten[1] and self.forgotten[0] <= ended

    def disturbances(self):
        """Each time in which something was wrong. A process that has stopped is replaced."""
        stopped_s = self.config.workers.drain_s + max(RESTART_S)
        of_hosts = [trouble for host in self.hosts for trouble in host.troubles]
        of_hosts = [(began, began + stopped_s if ended == math.inf else ended) for began, ended in of_hosts]
        return self.network.troubles + self.blocks + of_hosts

    def send_from_outside(self, session_id, command, **body):
        """Whatever becomes of the calling process."""
        write = partial(self.outsider.write, session_id, command, **body)
        self.network.later(0, lambda: self.waiters.append(asyncio.create_task(write())))

    def replace(self, host):
        if self.restarts:
            Host(self, host.only)

    async def around_write(self, host, message, send):
        counts = self.faults.counts
        counts["writes"] += 1
        if self.server.stream_of(message.subject):
            self.stream_writes.append(counts["writes"])
        if self.before_write:
            self.before_write(counts["writes"])

        def strikes(fault):
            if not self.crash:
                return not host.dead and self.faults.strike(fault)
            write, how, _ = self.crash
            reached = write in message.data if isinstance(write, bytes) else write == counts["writes"]
            if struck := reached and fault == CRASHES[how] and not counts[fault]:
                counts[fault] += 1
                if how in _ONLY_ON_STREAMS:  # The newest kind of cluster refuses the most.
                    self.server.flavour = "proposing"
            return struck

        if strikes("deaths before a write"):
            host.die()
        elif strikes("freezes before a write"):
            host.freeze(FROZEN_IN_STORY_S if self.crash else self.rng.choice(FREEZE_S))
            await asyncio.sleep(0)
        elif (stream := self.server.stream_of(message.subject)) and strikes("writes replicated slowly"):
            self.server.stall(stream, STALL_S)
        elif stream and strikes("leaders deposed before a write"):
            self.server.depose(stream, DEPOSED_S)
        elif stream and strikes("writes stored and refused") and self.server.flavour != "single":
            # Both the old leader and the new one take it, and the answer to the second copy arrives first.
            self.network.carry(host.connection, "sends", self.network.arrive, message, "")
        send()
        if strikes("deaths after a write"):
            host.die()

    def _stored(self, stream, message):
        self.history.stored(stream, message)
        if stream.config.get("retention") == "workqueue" and self.faults.strike("work items repeated"):
            self.network.later(self.rng.choice((0, 0.2, 3, 20)), self.server.take, message._replace(headers={}), "")

    def _strike_at_random(self):
        rng, strike, now = self.rng, self.faults.strike, self.loop.now
        if hosts := [host for host in self.hosts if not host.halted]:
            if strike("deaths"):
                rng.choice(hosts).die()
            elif strike("freezes"):
                rng.choice(hosts).freeze(rng.choice(FREEZE_S))
            elif strike("blocked event loops"):
                rng.choice(hosts).block(rng.choice(FREEZE_S))
            elif strike("graceful stops"):
                rng.choice(hosts).asked_to_stop.set()
            elif strike("disconnections"):
                seconds = rng.choice((0.5, 4, 20))
                for host in rng.choice((hosts, [rng.choice(hosts)])):
                    host.connection.cut(seconds)
            elif strike("partitions"):
                rng.choice(hosts).connection.partition(rng.choice((1.5, 5, 12, 25)))
        if strike("leader elections"):
            self.network.trouble(8)
            for stream in self.server.streams.values():
                if rng.random() < 1 / 3:
                    stream.leaderless_until = now + rng.uniform(4, 8)
        if not self.forgotten and now < STORM_S - 9 and strike("restores"):
            self.back_up_and_restore(rng.choice((0.3, 2, 8)))
        if strike("full stores"):
            self.server.full_until = now + rng.uniform(0.5, 6)
            self.network.trouble(self.server.full_until - now)


def simulate(seed, crash=None, trace=None):
    """Run one seed: a random workload under random faults or, with a `crash`, a fixed scenario."""
    with played(World(seed, crash, trace)) as outcome:
        return outcome


@contextmanager
def played(world):
    """Run the world to its end, and give the outcome. The world is taken down afterwards."""
    with _determined_by(world):
        try:
            world.loop.run_until_complete(world.run())
        except Exception:
            world.violations.append(traceback.format_exc())
        counts, crash = world.faults.counts.copy(), world.crash
        if crash and crash.write and not counts[CRASHES[crash.how]]:
            world.violations.append(f"The fault never struck, so this run shows nothing: {crash}.")
        yield Outcome(list(dict.fromkeys(world.violations)), counts, world.network.digest, world.stream_writes[:])
        world.restarts, world.crash, world.before_write, world.faults.chances = False, None, None, {}
        for host in world.hosts:
            host.dead = True
        world.loop.end(world.hosts)


def crashes(seed, story):
    """Each fault at each write of a fixed scenario. Up to its fault, a run is the same as one with none."""
    calm = simulate(seed, Crash(0, "freeze", story))
    writes = range(1, calm.counts["writes"] + 1)
    return [Crash(write, how, story) for write in writes for how in faults_at(write, calm.stream_writes, CRASHES)]


def faults_at(write, stream_writes, faults):
    return [how for how in faults if how not in _ONLY_ON_STREAMS or write in stream_writes]


def replay_command(seed, crash=None):
    fault = f" --story {crash.story} --write {crash.write} --fault {crash.how}" if crash else ""
    return f"python -m tests.simulation --seed {seed}{fault} --trace"


class _Tracebacks(logging.Handler):
    """The services log a traceback only for what they did not expect."""

    def __init__(self, violations):
        super().__init__()
        self._violations = violations

    def emit(self, record):
        if record.exc_info:
            self._violations.append(self.format(record))


@contextmanager
def _determined_by(world):
    """Give the product the world's clock and chance, and limits small enough for a short run to reach them."""
    loop, rng = world.loop, world.rng
    stand_ins = {
        "monotonic": (time.monotonic, loop.time),
        "time_ns": (time.time_ns, lambda: int((EPOCH_S + loop.now + getattr(PROCESS.get(), "skew_s", 0)) * 1e9)),
        "secrets": (secrets, SimpleNamespace(token_bytes=rng.randbytes, choice=rng.choice)),
    }
    limits = {
        "turnstream.store.log.session_log.SNAPSHOT_AFTER_BYTES": rng.choice((500, 2**18)),
        "turnstream.store.lifecycle.archive.SNAPSHOT_AFTER_BYTES": rng.choice((0, 2**13)),
        "turnstream.store.tables.segments.TARGET_BYTES": rng.choice((2_000, 2**19)),
        "turnstream.store.tables.spend.RECENT_SESSIONS": 2,
        "turnstream.store.redaction.feed.MAX_REMOVALS": 0 if world.purges_feed else 2_000,
    }

    def unhandled(_, context):
        error = context.get("exception")
        world.violations.append(
            "".join([context["message"], "\n", *(traceback.format_exception(error) if error else ())])
        )

    loop.set_exception_handler(unhandled)
    with ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("turnstream.")]:
            for name, (real, stand_in) in stand_ins.items():
                if vars(module).get(name) is real:
                    stack.enter_context(patch.object(module, name, stand_in))
        stack.enter_context(patch("turnstream.scheduling.claims.stand_in", _stand_in))
        for name, value in limits.items():
            stack.enter_context(patch(name, value))
        logger = logging.getLogger("turnstream")
        stack.enter_context(patch.multiple(logger, handlers=[_Tracebacks(world.violations)], propagate=False))
        # A collection empties weak caches, at a moment that the seed does not choose.
        gc.disable()
        stack.callback(gc.enable)
        yield
        for future in (*loop.tasks, *loop.futures):
            future._log_traceback = False
