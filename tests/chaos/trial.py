"""One trial: start everything, load it while striking it, let it come to rest, and check what it left."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random

import nats.errors

from tests.chaos.checks import CHECKS, Evidence
from tests.chaos.faults import RECOVERY_S, REPLICAS, Faults, Replica
from tests.chaos.load import ATTEMPT_S, Load, insist
from tests.store import raw
from tests.support.nats import NatsCluster, NatsServer
from tests.support.stack import Refused, caller
from tests.support.waiting import until

NAMESPACE = "turnstream"


@dataclass(frozen=True)
class Plan:
    seed: int
    runs: int = 2_000
    faults: int = 100
    callers: int = 40
    interval_s: float = 1.5
    longest_fault_s: float = 9  # Freezes then fall on both sides of the lease, and of a leader election.
    limit_s: float = 1_200
    cluster: bool = True
    fence: bool = True
    binary: str | None = None


@dataclass
class Report:
    figures: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


async def run_trial(plan, folder, progress=lambda text: None):
    async with AsyncExitStack() as stack:
        servers = (NatsCluster if plan.cluster else NatsServer)(folder / "nats", binary=plan.binary)
        stack.enter_context(servers)
        (journal := folder / "journal.jsonl").touch()
        flags = ["--nats", servers.url, "--replicas", "3" if plan.cluster else "1", "--journal", journal]
        flags += [] if plan.fence else ["--without-fence"]
        replicas = [Replica(name, number, folder, flags) for name, count in REPLICAS.items() for number in range(count)]
        for replica in replicas:
            stack.callback(replica.kill)
            replica.start()
        await until(lambda: all(one.is_ready() for one in replicas), what="the services", timeout_s=RECOVERY_S)
        api = await stack.enter_async_context(caller(servers.url, NAMESPACE))

        report, load = Report(), Load(api)
        faults = Faults(Random(plan.seed), replicas, servers.servers if plan.cluster else [], api.nc, folder)
        try:
            await _load_and_strike(plan, load, faults, progress)
            await until(partial(_all_archived, api), what="every session to be archived", timeout_s=RECOVERY_S)
            assert all(replica.is_ready() for replica in replicas)
        except* Exception as failures:
            report.violations += [f"the trial was cut short: {_describe(one)}" for one in _leaves(failures)]
        report.figures["faults"] = faults.counts.total()
        report.figures.update({f"  {kind} {how}": count for (kind, how), count in sorted(faults.counts.items())})
        report.figures.update({f"{name} acknowledged": load.counts[name] for name in ("prompt", "steer", "follow_up")})
        progress("\n".join([*report.violations, "Checking."]))
        try:
            await _check(api, load, [json.loads(line) for line in journal.read_text().splitlines()], report)
        except (AssertionError, Refused) as error:
            report.violations.append(f"the logs could not be read: {_describe(error)}")
        report.figures["tracebacks in service logs"] = sum(one.log.read_text().count("Traceback") for one in replicas)
        return report


async def _load_and_strike(plan, load, faults, progress):
    began_at = time.monotonic()

    def done():
        return load.counts["runs"] >= plan.runs and faults.counts.total() >= plan.faults

    def behind():
        return faults.counts.total() * plan.runs <= load.counts["runs"] * plan.faults * 1.1

    async def tell():
        while True:
            await asyncio.sleep(15)
            progress(f"{time.monotonic() - began_at:.0f} s: {load.counts['runs']} runs, {faults.counts.total()} faults")

    async with asyncio.timeout(plan.limit_s), asyncio.TaskGroup() as group:
        telling = group.create_task(tell())
        work = [group.create_task(load.converse(Random(f"{plan.seed}/{n}"), done)) for n in range(plan.callers)]
        work.append(group.create_task(faults.strike_until(done, behind, plan.interval_s, plan.longest_fault_s)))
        await asyncio.wait(work)
        telling.cancel()


async def _all_archived(api):
    """Only a session that is at rest, with all of its events on the feed, is archived."""
    await asyncio.sleep(0.5)
    with suppress(nats.errors.Error, raw.Refusal):
        return not await raw.streams(api.nc, NAMESPACE, "LOG_")


async def _check(api, load, journal, report):
    feed, inputs, executions = defaultdict(list), defaultdict(list), defaultdict(list)
    for message in await insist(lambda: raw.feed(api.nc, NAMESPACE), "the feed"):
        feed[message.subject.split(".")[2]].append(message)
    for sent in load.inputs:
        inputs[sent.session_id].append(sent)
    for entry in journal:
        executions[entry["session"]].append(entry)

    listed = [one["sessionId"] for one in await _listed(api)]
    if not sorted(listed) == sorted(load.sessions) == sorted(feed):
        counts = f"{len(load.sessions)} sessions were created, {len(listed)} are listed and {len(feed)} are on the feed"
        report.violations.append(counts)
    for session_id in load.sessions:
        events = await _pages(api, session_id, "events", "head")
        commits = await _pages(api, session_id, "commits", "total")
        seen = Evidence(events, commits, feed[session_id], inputs[session_id], executions[session_id])
        report.violations += [f"{check.__name__}: {session_id}: {text}" for check in CHECKS for text in check(seen)]
        report.figures.update(_figures(seen))


def _figures(seen):
    records = Counter(record["type"] for commit in seen.commits for record in json.loads(commit)["records"])
    return {
        "sessions": 1,
        "runs settled": records["agent_settled"],
        "runs failed": sum(event["outcome"] != "completed" for event in seen.of("agent_settled")),
        "takeovers": records["run_resumed"],
        "tool calls": records["tool_execution_end"],
        "  interrupted, and run again": len(seen.journal) - len({entry["key"] for entry in seen.journal}),
        "  reported as unknown": sum(event["isError"] for event in seen.of("tool_execution_end")),
        "compactions": sum("result" in event for event in seen.of("compaction_end")),
        "archivings": records["_archived"],
        "wakes": records["_woken"],
        "events": len(seen.events),
        "repeats on the feed": len(seen.feed) - len({message.json["seq"] for message in seen.feed}),
    }


async def _pages(api, session_id, field, total):
    found, subject = [], f"{session_id}.get_{field}"
    while True:
        page = await insist(partial(api.request, subject, {"after": len(found)}, ATTEMPT_S), subject)
        found += page[field]
        if len(found) >= page[total]:
            return found


async def _listed(api):
    found, body = [], {}
    while True:
        page = await insist(partial(api.request, "list", body), "list")
        found += page["sessions"]
        if "cursor" not in page:
            return found
        body = {"cursor": page["cursor"]}


def _leaves(error):
    return [leaf for one in error.exceptions for leaf in _leaves(one)] if isinstance(error, ExceptionGroup) else [error]


def _describe(error):
    return " ".join([type(error).__name__, str(error), *getattr(error, "__notes__", [])])
