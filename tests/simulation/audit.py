"""After the faults: wait for calm, then hold the server's contents and the services' views against the history."""

import asyncio
import json
from contextlib import suppress

from tests.simulation import files, memory, redaction, tenancy
from tests.simulation.invariants import ALWAYS, CHECKS, Log
from tests.simulation.jetstream import Stream
from tests.simulation.lasting import wait_id
from tests.simulation.loop import Process
from tests.simulation.network import Connection
from tests.simulation.workload import Caller
from turnstream.engine.state import State
from turnstream.store import Store
from turnstream.store.lifecycle.rebuild import rebuild_catalog
from turnstream.store.log.errors import Deleted
from turnstream.store.log.session_log import fold_records
from turnstream.store.tables.segments import Segment

CALM_WITHIN_S = 240
SOON_S = 70
"""A later deadline is not waited for. It passes with the hours that go by at a stroke."""
SHARED = "TURNSTREAM_"


async def audit(world):
    def report(violations):
        world.violations += violations
        return world.violations

    logs = {session_id: Log(world.history, session_id) for session_id in world.history.session_ids}
    if report([violation for check in ALWAYS for violation in check(world, logs)]):
        return
    logs = await _calm(world)
    if not all(task.done() for task in world.waiters):
        stuck = [(one.session_id, one.command, one.body) for one in world.requests if not (one.replies or one.refusals)]
        report([f"A caller was never answered: {stuck}."])
    report([violation for check in CHECKS for violation in check(world, logs)])
    for task in world.waiters:
        task.done() and task.result()
    if world.violations:
        return

    # What has to outwait a frozen process is cleared up after an hour, so let one pass at a stroke.
    for _ in range(2):
        world.network.trouble(3_700)
        world.loop.now += 3_700
        await asyncio.sleep(1)
        logs = await _calm(world)
    report([violation for check in CHECKS for violation in check(world, logs)])
    report(list(_leftovers(world, logs)))
    report([*files.changes_come_with_results(logs), *files.blobs_are_what_the_logs_name(world, logs)])
    report(list(files.callers_get_what_they_asked_for(world, logs)))
    report(list(memory.each_line_is_added_once(world, logs)))
    report(list(redaction.the_feed_has_no_old_copy(world, logs)))
    report(list(redaction.nothing_holds_the_secret(world, "In the end")))
    report(await _wrongly_listed(world, logs))
    for host in world.hosts:
        if host.store and not host.dead:
            report(await host.spawn(_stale_views(host.name, host.store, logs)))
    report(world.loop.never_retrieved())

    world.restarts = False
    for host in world.hosts:
        host.die()
    await asyncio.sleep(1)
    if not world.violations:
        report(await _rebuild_differs(world, logs))
    world.faults.counts.update(_coverage(logs))


async def _calm(world):
    """Wait until nothing is left to do, answering what waits for that, and return the logs."""
    logs = {}
    clerk, deadline = await Caller(world, "clerk").open(), world.loop.now + CALM_WITHIN_S
    while True:
        await asyncio.sleep(2)
        history = world.history  # A restore replaces it.
        for session_id in history.session_ids:
            log = logs.get(session_id)
            newly_deleted = log and not log.deleted and session_id in history.tombstones
            if not log or newly_deleted or log.commits != history.commits(session_id):
                logs[session_id] = Log(history, session_id)
        if world.loop.now > deadline or not _is_busy(world, logs):
            return logs
        for log in logs.values() if not world.scripted else ():
            world.waiters += map(asyncio.create_task, _chores(clerk, log))


def _chores(clerk, log):
    """A child's approvals and questions are answered in its parent, so that one which is not shown there is missed."""
    is_shown_in_parent = log.spawned_by and not log.answer
    for wait in log.open(("approval_requested", "wait_started"), ("approval_resolved", "wait_ended"), wait_id):
        is_for_people = wait.get("kind", "question") == "question"
        if wait.get("kind") != "agent" and "expiresAt" not in wait and not (is_for_people and is_shown_in_parent):
            yield clerk.answer(log.id, wait)
    ticks = [one["timerId"] for one in log.of("timer_fired")]
    for timer in log.open(("timer_set",), ("timer_fired", "timer_cancelled"), lambda fields: fields["timerId"]):
        if "cron" in timer and timer["timerId"] in ticks:
            yield clerk.write(log.id, "unschedule", timerId=timer["timerId"])


def _is_busy(world, logs):
    def is_fed(log):
        fed = world.history.feed.get(log.id, ())
        if log.cut_short:
            return any(message.subject.endswith(".session_deleted") for message in fed)
        return any(json.loads(message.data)["seq"] == log.events[-1].fields["seq"] for message in reversed(fed))

    return (
        any(world.loop.now < ended for _, ended in world.network.troubles)
        or any(host.halted and not host.dead for host in world.hosts)
        or not all(task.done() for task in world.waiters)
        or any(name.startswith(f"{SHARED}DELETING_") for name in world.server.streams)
        or any(
            ".large." in subject and subject.rpartition(".")[2] not in world.server.streams
            for subject in _stream(world, "REGISTRY").by_subject
        )
        or any(log.unfinished() or not is_fed(log) for log in logs.values())
        or any(due_s < world.loop.now + SOON_S for log in logs.values() for due_s in log.deadlines.values())
        or any(_unsettled_streams(world, _table(world, "session")))
    )


def _stream(world, name):
    return world.server.streams[SHARED + name]


def _table(world, table):
    messages, prefix = _stream(world, "CATALOG").messages.values(), f"turnstream.catalog.{table}."
    return {
        one.subject.removeprefix(prefix): json.loads(one.data) for one in messages if one.subject.startswith(prefix)
    }


def _unsettled_streams(world, places):
    streams, storage = world.server.streams, world.config.storage
    live = {f"{SHARED}LOG_{name}_{one['generation']}_{one['token']}" for name, one in places.items() if "token" in one}
    for name in sorted(live ^ {name for name in streams if name.startswith(f"{SHARED}LOG_")}):
        yield f"The stream {name} is {'an orphan' if name in streams else 'missing'}."
    if len(live) > (storage.max_live_sessions if storage.archive_after_s > 60 else 0):
        yield f"Sessions were never archived: {sorted(live)}."
    for queue in ("TURNS", "COMPACTION", "FANOUT", "DUE"):
        yield from (f"A work item remains: {subject}." for subject in _stream(world, queue).by_subject)
    yield from tenancy.left_in_line(world)


def _leftovers(world, logs):
    places = _table(world, "session")
    # A late write may leave a spare copy or a needless note behind. A death alone must not.
    only_a_death = world.crash and world.crash.how.startswith("die")
    yield from _unsettled_streams(world, places)
    for subject in _stream(world, "BLOBS").by_subject:
        _, _, session_id, kind, name, _ = subject.split(".")
        # A fork that a redaction kept from appearing has a tombstone, and no log.
        is_deleted = logs[session_id].deleted if session_id in logs else session_id in world.history.tombstones or None
        if is_deleted != (kind == "tombstone"):
            yield f"A blob outlives its session: {subject}."
        elif only_a_death and kind not in ("tombstone", "snapshot", "file"):
            place = places[session_id]
            if kind != place.get("token") and name not in [Segment(*one).name for one in place["segments"]]:
                yield f"A blob is of no use: {subject}."
    # A deposed leader can hide a waiting run's mark from the archiver, which would have removed it. Such a mark has no
    # time, so the sweep never acts on it, and it goes when its session is deleted.
    was_misled = world.faults.counts["reads answered by a deposed leader"]
    for mark in _stream(world, "REGISTRY").messages.values():
        place = places.get(mark.subject.rpartition(".")[2], ())
        if ".mark." not in mark.subject or "token" in place:
            continue
        if not (was_misled and "archived" in place and "atMs" not in json.loads(mark.data)):
            yield f"A mark remains: {mark.subject}."
    yield from (f"A reminder remains: {subject}." for subject in _stream(world, "REMINDERS").by_subject)
    keys = _table(world, "key")
    for log in logs.values():
        if log.deleted:
            feed = _stream(world, "EVENTS")
            on_feed = {feed.messages[seq].subject for seq in feed.matching(f"turnstream.events.{log.id}.*")}
            if on_feed != {f"turnstream.events.{log.id}.session_deleted"}:
                yield f"{log.id} is deleted, and the feed has {sorted(on_feed)}."
            if places[log.id].keys() != {"v", "deleted"}:
                yield f"{log.id} is deleted, and the catalog has {places[log.id]}."
        elif log.own[0].fields.get("key") and log.id not in keys.values():
            yield f"{log.id} cannot be found by its key."


async def _wrongly_listed(world, logs):
    caller = await Caller(world, "auditor").open()
    pages = []
    for memories in (False, True):
        pages.append(await caller.read("", "list", memories=memories))
        while "cursor" in pages[-1]:
            pages.append(await caller.read("", "list", memories=memories, cursor=pages[-1]["cursor"]))
    listed = sorted((one["sessionId"], one["head"]) for page in pages for one in page["sessions"])
    expected = sorted((log.id, log.events[-1].fields["seq"]) for log in logs.values() if not log.deleted)
    return [] if listed == expected else [f"The list of sessions is {listed}, and not {expected}."]


async def _stale_views(name, store, logs):
    """The state that a process has cached, or loads from a snapshot, must be a replay of the history."""
    violations = []
    for log in logs.values():
        replayed, seen = State(), None
        fold_records(replayed, [record.fields for record in log.records])
        with suppress(Deleted):
            view = await store.logs.current(log.id)
            seen = view.state, [commit.data for commit in await view.chain.read(range(1, view.length + 1))]
        if seen != (None if log.deleted else (replayed, log.commits)):
            violations.append(f"{log.id}: what {name} sees is not a replay of the log.")
    return violations


async def _rebuild_differs(world, logs):
    def catalog():
        """Less the counts of generations, a live stream's format, and sessions that are deleted or never appeared."""
        alive = [log.id for log in logs.values() if not log.deleted]
        return {
            **{
                name: place | {"generation": 0} | ({"v": 0} if "token" in place else {})
                for name, place in _table(world, "session").items()
            },
            **{
                f"key {key}": name for key, name in _table(world, "key").items() if name in alive and name not in copies
            },
            "index": sorted({one.rpartition(".")[2] for one in _stream(world, "INDEX").by_subject} & set(alive)),
        }

    copies = [log.id for log in logs.values() if log.of("session_imported")]
    before = catalog()
    for name in ("CATALOG", "INDEX", "REGISTRY"):
        stream = _stream(world, name)
        Stream.__init__(stream, stream.config, world.loop.now)
    store = await Store.open(Connection(world.network, Process(world.loop, "rebuilder")), "turnstream")
    await rebuild_catalog(store, lambda _: None)
    after = catalog()
    violations = [
        f"The rebuilt catalog differs in {name}: {before.get(name)} became {after.get(name)}."
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    return violations + await _stale_views("a new process", store, logs)


def _coverage(logs):
    kinds = {
        "agent_settled": "runs",
        "run_resumed": "runs taken over",
        "tool_execution_end": "tool calls",
        "approval_resolved": "approvals",
        "auto_retry_start": "model calls retried",
        "compaction_end": "compactions",
        "session_rewound": "rewinds",
        "session_created": "creates",
        "session_forked": "forks",
        "session_imported": "imports",
        "session_deleted": "deletes",
        "redacted": "redactions",
        "file_written": "files written",
        "file_deleted": "files deleted",
        "wait_ended": "waits",
        "timer_fired": "timers fired",
        "run_retried": "runs retried",
        "_child": "children",
        "_child_dismissed": "children dismissed",
        "_confirmed": "claims confirmed by a write",
        "_archived": "archives",
        "_woken": "wakes",
    }
    return [kinds[record.type] for log in logs.values() for record in log.own if record.type in kinds]
