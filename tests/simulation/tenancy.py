"""What must hold for tenants. Like the other checks, these read the history and do not use the engine."""

import json
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from turnstream.engine.run.work import tenant_id

TENANT_OF_KEY = {"red": "a", "green": "b"}
"""A key always goes with one tenant, so that the checks of keys need not know of tenants."""
TROUBLE_LASTS_S = 15
"""The sweep makes up for a lost announcement within this time."""
NOTICED_WITHIN_S = 1


class Slot(NamedTuple):
    tenant: str | None
    session_id: str
    process: object
    began: float
    ended: float


def tenant_of(log):
    return log.records[0].fields.get("tenant")


def slots(logs):
    """Each claim of a run, for as long as it was held."""
    for log in logs.values():
        claim = None
        for fields, commit in log.own:
            if fields["type"] in ("_claimed", "_released") and fields.get("lane", "turn") == "turn":
                if claim:
                    yield Slot(tenant_of(log), log.id, claim.writer, claim.at, commit.at)
                claim = commit if fields["type"] == "_claimed" else None
        if claim and not log.deleted:
            yield Slot(tenant_of(log), log.id, claim.writer, claim.at, math.inf)


def _overlaps(troubles, began, ended):
    return any(since <= ended and began - TROUBLE_LASTS_S <= until for since, until in troubles)


def max_runs_holds(world, logs):
    """A worker that could not answer may have been taken for dead, so its runs do not count."""
    limit, held = world.config.tenants.max_runs or math.inf, [slot for slot in slots(logs) if slot.tenant]
    for new in held:
        at_work = [
            slot.session_id
            for slot in held
            if slot.tenant == new.tenant
            and slot.began <= new.began < slot.ended
            and not _overlaps(world.network.troubles + slot.process.troubles, slot.began, new.began)
        ]
        if len(at_work) > limit:
            yield f"The tenant {new.tenant} had more than {limit} runs at work at {new.began:.2f}: {at_work}."


def turns_are_fair(world, logs):
    """No worker gives a tenant a further slot while another tenant, which has none, waits to begin a run."""
    held, troubles = list(slots(logs)), world.disturbances()
    for log in logs.values():
        for since, until in _waits_to_begin(log) if tenant_of(log) else ():
            for new in held:
                then = [slot for slot in held if slot.began <= new.began < slot.ended + NOTICED_WITHIN_S]
                alike = [one for one in then if (one.tenant, one.process) == (new.tenant, new.process)]
                if (
                    since + NOTICED_WITHIN_S < new.began < until - NOTICED_WITHIN_S
                    and new.tenant
                    and any(one.began < new.began < one.ended for one in alike)
                    and tenant_of(log) not in {slot.tenant for slot in then}
                    and not _overlaps(troubles, since, new.began)
                ):
                    yield f"{log.id} waited while the tenant {new.tenant} got a further slot, for {new.session_id}."


def _waits_to_begin(log):
    """From the opening of each run that needed only a worker, to the session's next commit by one."""
    since, is_busy = None, set()
    for fields, commit in log.own:
        match fields["type"]:
            case "_run" if not is_busy:
                since = commit.at
            case "_claimed" | "agent_settled" if since is not None:
                yield since, commit.at
                since = None
        match fields["type"]:
            case "_claimed" if fields.get("lane", "turn") == "turn":
                is_busy.add("turn")
            case "_released" if fields.get("lane", "turn") == "turn":
                is_busy.discard("turn")
            case "compaction_start" | "rewind_started":
                is_busy.add("summary")
            case "compaction_end" | "session_rewound" | "rewind_failed":
                is_busy.discard("summary")


def each_call_counts_once(world, logs):
    used, counted, lost = Counter(), Counter(), defaultdict(int)
    for log in filter(tenant_of, logs.values()):
        for fields, _ in log.own:
            holder = {"message_end": "message", "compaction_end": "result"}.get(fields["type"])
            if holder or fields["type"] in ("_spent", "session_rewound"):
                tokens = (fields.get(holder, {}) if holder else fields).get("usage", {}).get("output", 0)
                used[tenant_id(tenant_of(log))] += tokens
                lost[tenant_id(tenant_of(log))] += tokens * (log.deleted and world.faults.counts["full stores"] > 0)
    for message in world.server.streams["TURNSTREAM_CATALOG"].messages.values():
        if message.subject.startswith("turnstream.catalog.spend."):
            counted[message.subject.rpartition(".")[2][:32]] += json.loads(message.data)["usage"]["output"]
    # A delete in a full store may have no room to count, and a call that a restore undid was still made.
    for tenant in used | counted:
        if counted[tenant] < used[tenant] - lost[tenant] or (counted[tenant] > used[tenant] and not world.forgotten):
            yield f"A tenant's sessions used {used[tenant]} tokens, and {counted[tenant]} are counted."


def left_in_line(world):
    """A dead worker, a stale read or a restore may leave a count of runs. Whoever needs the slot clears it."""
    living = {host.process_id for host in world.hosts if host.store and not host.dead}
    is_exact = not (world.forgotten or world.faults.counts["reads answered by a deposed leader"])
    for message in world.server.streams["TURNSTREAM_LINE"].messages.values():
        if ".ticket." in message.subject or (is_exact and living & json.loads(message.data).keys()):
            yield f"Something remains in the line: {message.subject}."
