"""Callers whose work outlasts a call: waits, timers, sub-agents and retry. Each errand has a session of its own.

Every step of an errand may be taken again, so one that a restore has undone is simply done again from its beginning.
"""

import asyncio
import itertools
import math
import time
from dataclasses import dataclass

from tests.chaos import load
from tests.chaos.faults import now_ms
from tests.chaos.tenants import FREE, UNPAID
from tests.support.stack import Refused

POLL_S = 0.7
WAITS_FOR_EVER_S = 180


class _Restored(Exception):
    pass


@dataclass
class Errand:
    tag: str
    story: object
    tenant: str | None
    api: object
    forgotten: object
    folder: object
    session_id: str = ""
    began_ms: float = 0
    ended_ms: float = math.inf

    async def carry_out(self):
        while True:
            self.began_ms, self.session_id = now_ms(), ""
            try:
                body = {"agent": "planner", "key": self.tag} | ({"tenant": self.tenant} if self.tenant else {})
                self.session_id = (await self._request("create", body))["sessionId"]
                await self.story(self)
            except _Restored:
                continue
            self.ended_ms = now_ms()
            return

    async def send(self, command, session_id=None, **body):
        request_id = "-".join((self.tag, command, body.get("waitId") or body.get("timerId", "")))
        return await self._request(f"{session_id or self.session_id}.{command}", body | {"requestId": request_id})

    async def prompt(self, orders):
        await self.send("prompt", message=f"{self.tag}: {orders}")

    async def until(self, event_type, count=1, session_id=None, **fields):
        """The events of these types that have these fields, once there are so many. Reading passes no deadline."""
        session_id, deadline = session_id or self.session_id, time.monotonic() + WAITS_FOR_EVER_S
        while time.monotonic() < deadline:
            events = (await self._request(f"{session_id}.get_events", {"limit": 1_000}))["events"]
            found = [one for one in events if one["type"] in event_type.split("|") and fields.items() <= one.items()]
            if len(found) >= count:
                return found
            await asyncio.sleep(POLL_S)
        raise AssertionError(f"{session_id} waits for ever: it has {len(found)} of {count} {event_type} {fields}")

    async def _request(self, subject, body):
        async def attempt():
            if self.began_ms < self.forgotten.until_ms < math.inf:
                raise _Restored
            try:
                return await self.api.request(subject, body, load.ATTEMPT_S)
            except Refused as refusal:
                if refusal.code != "not_found":
                    raise
                # A child may not have been made yet, and a node that has lost its leadership knows of nothing new.
                raise Refused({"code": "unavailable", "message": refusal.message}) from None

        return await load.insist(attempt, f"{subject} {body}")


async def a_job_and_a_question(errand):
    await errand.prompt("job ask_user")
    for wait in await errand.until("wait_started", 2):
        await errand.send("resolve", waitId=wait["waitId"], content=f"For {wait['waitId']}.")
    await errand.until("agent_settled")


async def a_wait_that_expires(errand):
    await errand.prompt("brief_job")
    await errand.until("wait_ended", reason="expired")
    await errand.until("agent_settled")


async def timers(errand):
    """The last one finds its session archived."""
    for after_s in 0, 1, 8:
        await errand.send("schedule", timerId=f"in-{after_s}", message=f"Timer in-{after_s}", afterS=after_s)
    await errand.until("input_finished", 3)


async def a_retry(errand):
    await errand.prompt("outage")
    first, *_ = await errand.until("input_finished")
    (errand.folder / f"{errand.tag}.over").touch()
    if first["outcome"] == "failed":
        await errand.send("retry")
    await errand.until("input_finished", outcome="completed")


async def children(errand):
    await errand.prompt("helper helper+ask_user background background+brief_job")
    [question] = await errand.until("wait_started", kind="question")
    await errand.send("resolve", waitId=question["waitId"], content=f"For {question['waitId']}.")
    await errand.until("input_finished", 3)


async def an_aborted_parent(errand):
    await errand.prompt("helper+job")
    [wait] = await errand.until("wait_started")
    await errand.send("abort")
    await errand.until("agent_settled", session_id=wait["childId"], aborted=True)


async def a_deleted_parent(errand):
    await errand.prompt("helper+job background+job")
    await errand.until("wait_started|session_deleted")  # A delete that was under way may outlive a restore.
    await errand.send("delete")


async def a_deleted_child(errand):
    await errand.prompt("helper+job")
    [wait] = await errand.until("wait_started")
    await errand.send("delete", wait["childId"])
    await errand.until("agent_settled")


async def a_script(errand):
    """Its calls end in parallel, and it is replayed after an approval, at the least."""
    await errand.prompt("run_code")
    asked, *_ = await errand.until("approval_requested|agent_settled")
    if "approvalId" in asked:
        await asyncio.sleep(POLL_S)  # Time for the script to be stopped.
        await errand.send("approve", approvalId=asked["approvalId"], allow=True)
    await errand.until("agent_settled")
    if (await errand.until("input_finished"))[0].get("errorCode") == "workers_lost":
        return
    *nested, script = await errand.until("tool_execution_end")
    texts = [end["result"]["content"][0]["text"] for end in (*nested, script)]
    if texts[-1] != f"[{','.join(texts[:4])}]" or len(nested) != 6:
        raise AssertionError(f"the script's calls and the script itself ended as {texts}")


async def a_tenant_at_its_cap(errand):
    await errand.prompt("")
    await errand.until("input_finished")


STORIES = (
    timers,
    children,
    a_deleted_parent,
    a_job_and_a_question,
    an_aborted_parent,
    a_deleted_child,
    a_wait_that_expires,
    a_retry,
    a_script,
    a_tenant_at_its_cap,
)


class Errands:
    def __init__(self, api, forgotten, folder):
        self._shared, self._forgotten, self._stories = (api, forgotten, folder), forgotten, itertools.cycle(STORIES)
        self.begun, self.failures = [], []

    async def run(self, done):
        """One caller. Together they tell each story at least once."""
        while not done() or len(self.begun) < len(STORIES):
            story, number = next(self._stories), len(self.begun)
            tenant = UNPAID if story is a_tenant_at_its_cap else FREE if number % 2 else None
            self.begun.append(errand := Errand(f"e{number}", story, tenant, *self._shared))
            await self._carry_out(errand)

    async def redo_the_forgotten(self):
        undone = [one for one in self.begun if self._forgotten.overlaps(one.began_ms, one.ended_ms)]
        await asyncio.gather(*map(self._carry_out, undone))

    async def _carry_out(self, errand):
        try:
            await errand.carry_out()
        except (AssertionError, Refused) as error:
            self.failures.append(f"{errand.story.__name__}: {errand.session_id}: {error!r}")
