"""One trial: start everything, load it while striking it, let it come to rest, and check what it left."""

import asyncio
import json
import time
from base64 import b64decode
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from random import Random

import nats.errors

from tests.chaos import tenants
from tests.chaos.checks import CHECKS, CONVERSATION_CHECKS, Evidence, logs_have_no_tracebacks
from tests.chaos.cluster import Cluster
from tests.chaos.errands import Errands
from tests.chaos.faults import RECOVERY_S, Faults
from tests.chaos.lasting import LASTING_CHECKS
from tests.chaos.load import ATTEMPT_S, Load, insist
from tests.chaos.processes import Replica
from tests.chaos.service import Settings
from tests.store import raw
from tests.support.stack import Refused, caller
from tests.support.waiting import until

NAMESPACE = "turnstream"
REPLICAS = {"api": 2, "turns": 3, "compaction": 2, "fanout": 2}


@dataclass(frozen=True)
class Plan:
    seed: int
    runs: int = 100
    faults: int = 40
    callers: int = 12
    errands: int = 4
    interval_s: float = 1.0
    longest_fault_s: float = 9  # Freezes then fall on both sides of the lease, and of a leader election.
    limit_s: float = 1_200
    nodes: int = 3
    restore: bool = True
    without: tuple[str, ...] = ()
    binary: str | None = None

    @property
    def think_s(self):
        """A caller's mean pause. The runs take about as long again, so they last as long as the faults do."""
        return self.callers * self.faults * self.interval_s / self.runs / 2


@dataclass
class Report:
    figures: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


async def run_trial(plan, folder, progress=lambda text: None):
    folder.mkdir(parents=True, exist_ok=True)
    (journal := folder / "journal.jsonl").touch()
    async with AsyncExitStack() as stack:
        cluster = stack.enter_context(Cluster(folder, plan.nodes, plan.binary))
        replicas = [stack.enter_context(one) for one in _replicas(plan, cluster, folder, journal)]

        def all_ready():
            return all(replica.is_ready() for replica in replicas)

        await until(all_ready, what="the services", timeout_s=RECOVERY_S)
        api = await stack.enter_async_context(caller(cluster.url, NAMESPACE))
        report, faults = Report(), Faults(plan, Random(plan.seed), replicas, cluster, api.nc, folder)
        load, errands = Load(api, faults.forgotten, plan.think_s), Errands(api, faults.forgotten, folder)
        months = {_this_month()}
        try:
            for tenant, limits in tenants.LIMITS.items():
                await insist(partial(api.request, "set_tenant", {"tenant": tenant, **limits}), "set_tenant")
            await _load_and_strike(plan, load, errands, faults, progress)
            await errands.redo_the_forgotten()
            await until(partial(_all_archived, api), what="every session to be archived", timeout_s=RECOVERY_S)
            assert all_ready()
        except* Exception as failures:
            report.violations += [f"the trial was cut short: {_describe(one)}" for one in _leaves(failures)]
        report.violations += errands.failures
        report.figures["faults"] = faults.counts.total()
        report.figures.update({f"  {kind} {how}": count for (kind, how), count in sorted(faults.counts.items())})
        report.figures.update(
            {f"{name} acknowledged": load.counts[name] for name in ("prompt", "steer", "follow_up", "redact")}
        )
        report.figures.update({"sessions deleted": len(load.deleted), "stale not_found": load.counts["stale reads"]})
        report.figures["errands"] = len(errands.begun)
        progress("\n".join([*report.violations, "Checking."]))
        try:
            entries = [json.loads(line) for line in journal.read_text().splitlines()]
            sessions = await _check(api, load, entries, faults.forgotten, report)
            await _check_tenants(api, sessions, load.tenant_of, faults.is_calm, months | {_this_month()}, report)
        except (AssertionError, Refused) as error:
            report.violations.append(f"the logs could not be read: {_describe(error)}")
        report.violations += logs_have_no_tracebacks(replica.log for replica in replicas)
        return report


def _replicas(plan, cluster, folder, journal):
    for service, count in REPLICAS.items():
        for number in range(count):
            name = f"{service}-{number}"
            # A relay costs CPU, so the first replica of each service goes without, and is never cut off.
            link, url = cluster.link_for(name) if number else (None, cluster.url)
            files = journal, folder / f"{name}.ready", folder / f"{name}.block"
            yield Replica(folder, name, Settings(service, url, plan.nodes, plan.without, *files), link)


async def _load_and_strike(plan, load, errands, faults, progress):
    began_at = time.monotonic()

    def done():
        return load.counts["runs"] >= plan.runs and faults.counts.total() >= plan.faults

    def behind():
        return faults.counts.total() * plan.runs <= load.counts["runs"] * plan.faults * 1.2

    async def tell():
        while True:
            await asyncio.sleep(15)
            progress(f"{time.monotonic() - began_at:.0f} s: {load.counts['runs']} runs, {faults.counts.total()} faults")

    async with asyncio.timeout(plan.limit_s), asyncio.TaskGroup() as group:
        telling = group.create_task(tell())
        callers = zip(range(plan.callers), cycle(tenants.OF_CALLERS))
        work = [group.create_task(load.converse(Random(f"{plan.seed}/{n}"), done, tenant)) for n, tenant in callers]
        work += [group.create_task(errands.run(done)) for _ in range(plan.errands)]
        work.append(group.create_task(faults.strike_until(done, behind)))
        await asyncio.wait(work)
        telling.cancel()


async def _all_archived(api):
    """Only a session that is at rest, with all of its events on the feed, is archived."""
    await asyncio.sleep(0.5)
    with suppress(nats.errors.Error, raw.Refusal):
        return not await raw.streams(api.nc, NAMESPACE, "LOG_")


async def _check(api, load, journal, forgotten, report):
    feed, inputs, executions = defaultdict(list), defaultdict(list), defaultdict(list)
    for message in await insist(lambda: raw.feed(api.nc, NAMESPACE), "the feed"):
        feed[message.subject.split(".")[2]].append(message)
    for sent in load.inputs:
        inputs[sent.session_id].append(sent)
    for entry in journal:
        executions[entry["session"]].append(entry)

    infos = await _listed(api)
    listed = [one["sessionId"] for one in infos if one["agent"] == "default"]
    expected = set(load.sessions) - load.deleted
    # A create that is sent again after a restore makes a new session, and the first attempt may yet make its own.
    strangers = set(listed) - set(load.sessions)
    wrong = (expected ^ set(listed)) - load.in_doubt - (strangers if len(strangers) <= len(load.in_doubt) else set())
    if wrong or len(listed) != len(set(listed)):
        report.violations.append(f"the list repeats sessions, or is wrong about {sorted(wrong)}")
    gone = {session_id for session_id, messages in feed.items() if messages[-1].json["type"] == "session_deleted"}
    if unknown := feed.keys() - {one["sessionId"] for one in infos} - gone - load.deleted - load.in_doubt:
        report.violations.append(f"on the feed, and not listed: {sorted(unknown)}")

    sessions = {}
    for session_id in (one["sessionId"] for one in infos):
        events = await _pages(api, session_id, "events", "head")
        commits = await _pages(api, session_id, "commits", "total")
        files = {one["seq"]: await _read(api, one) for one in events if one["type"] == "file_written"}
        sessions[session_id] = Evidence(
            events, commits, feed[session_id], inputs[session_id], executions[session_id], forgotten, files
        )
    for session_id, seen in sessions.items():
        found = [(check, check(seen)) for check in CHECKS + CONVERSATION_CHECKS * (session_id in listed)]
        found += [(check, check(seen, sessions)) for check in LASTING_CHECKS if session_id not in listed]
        report.violations += [f"{check.__name__}: {session_id}: {text}" for check, texts in found for text in texts]
        report.figures.update(_figures(seen))
    return sessions


async def _check_tenants(api, sessions, asked_for, is_calm, months, report):
    counted, logged, listed = Counter(), Counter(), {}
    for tenant in (tenants.LIMITED, tenants.FREE):
        listed[tenant] = [one["sessionId"] for one in await _listed(api, tenant=tenant)]
        for month in months:
            total = await insist(partial(api.request, "get_tenant", {"tenant": tenant, "month": month}), "get_tenant")
            counted[tenant] += total["usage"]["input"]
    for session_id in asked_for.keys() | set(listed[tenants.LIMITED]):
        if (seen := sessions.get(session_id)) and (tenant := tenants.tenant_of(seen)):
            state = await insist(partial(api.request, f"{session_id}.get_state", {}), "get_state")
            logged[tenant] += state["usage"]["input"]
    for check, *evidence in (
        (tenants.a_session_keeps_its_tenant, sessions, asked_for, listed),
        (tenants.each_call_is_counted_once, counted, logged),
        (tenants.a_cap_of_nothing_buys_nothing, sessions),
        (tenants.max_runs_holds, sessions, is_calm),
    ):
        report.violations += [f"{check.__name__}: {text}" for text in check(*evidence)]
    report.figures["sessions of tenants"] = sum(bool(tenants.tenant_of(seen)) for seen in sessions.values())
    report.figures["tokens counted for tenants"] = counted.total()


def _this_month():
    return time.strftime("%Y-%m", time.gmtime())


def _figures(seen):
    records = Counter(record["type"] for commit in seen.commits for record in json.loads(commit)["records"])
    return {
        "sessions": 1,
        "runs settled": records["agent_settled"],
        "runs failed or aborted": sum(event["outcome"] != "completed" for event in seen.of("agent_settled")),
        "takeovers": records["run_resumed"],
        "tool calls": records["tool_execution_end"],
        "  interrupted, and run again": len(seen.journal) - len({entry["key"] for entry in seen.journal}),
        "  ended with an error": sum(event["isError"] for event in seen.of("tool_execution_end")),
        "  frozen as they started": sum(
            entry["time"] - entry.get("checked", entry["time"]) > 500 for entry in seen.journal
        ),
        "files written": records["file_written"],
        "redactions": records["redacted"],
        "scripts": sum(event["toolName"] == "run_code" for event in seen.of("tool_execution_end")),
        "waits": records["wait_ended"],
        "timers fired": records["timer_fired"],
        "children": records["_child"],
        "runs retried": records["run_retried"],
        "claims confirmed by a write": records["_confirmed"],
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


async def _read(api, written):
    subject, body = f"{written['sessionId']}.read_file", {"path": written["path"], "seq": written["seq"]}
    try:
        return b64decode((await insist(partial(api.request, subject, body, ATTEMPT_S), subject))["data"]).decode()
    except Refused as refusal:
        return _describe(refusal)


async def _listed(api, **filters):
    found, body = [], filters
    while True:
        page = await insist(partial(api.request, "list", body), "list")
        found += page["sessions"]
        if "cursor" not in page:
            return found
        body = filters | {"cursor": page["cursor"]}


def _leaves(error):
    return [leaf for one in error.exceptions for leaf in _leaves(one)] if isinstance(error, ExceptionGroup) else [error]


def _describe(error):
    return " ".join([type(error).__name__, str(error), *getattr(error, "__notes__", [])])
