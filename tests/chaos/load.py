"""Callers on plain NATS, who keep their own record of what they were told."""

import asyncio
import itertools
import math
import time
from base64 import b64encode
from collections import Counter
from dataclasses import dataclass

import nats.errors

from tests.chaos.faults import now_ms
from tests.chaos.tenants import LIMITED
from tests.store import raw
from tests.support.stack import Refused

ATTEMPT_S = 5
GIVE_UP_S = 150
TOOL_PLANS = ["", "", "plain", "threaded", "once", "nested", "plain once", "plain threaded nested"]
PAUSES_MS = [0, 0, 20, 100, 400, 400, 1_200]
REDACTED_SHARE = 0.2


@dataclass
class Sent:
    session_id: str
    text: str
    sent_ms: int
    accepted: dict | None = None
    accepted_ms: float = math.inf
    finished: dict | None = None
    redacted: bool = False
    over_ms: float = math.inf
    """When the exchange that it was part of had ended."""

    @property
    def card(self):
        return f"card-of-{self.text.split()[0]}-only"

    @property
    def path(self):
        """Of a file that holds the card, and is written just before that is redacted."""
        return f"/cards/{self.text.split()[0]}.txt"


class _SessionForgotten(Exception):
    pass


class Load:
    def __init__(self, api, forgotten, think_s):
        self._api, self._forgotten, self._think_s, self._ids = api, forgotten, think_s, itertools.count(1)
        self.sessions, self.deleted, self.inputs, self.counts = [], set(), [], Counter()
        self.tenant_of = {}
        self.in_doubt = set()
        """Sessions whose creation or deletion a restore may have undone."""

    async def converse(self, random, done, tenant):
        """One caller. It often pauses for long enough that its session is archived, and comes back to older ones."""
        own = []
        while not done():
            if not own or random.random() < 0.25:
                own.append(await self._create_or_delete("create", **({"tenant": tenant} if tenant else {})))
                self.tenant_of[own[-1]] = tenant
                self.sessions.append(own[-1])
            session_id = random.choice(own)
            try:
                for _ in range(random.randint(3, 12)):
                    await asyncio.sleep(random.uniform(0, 2 * self._think_s))
                    if done():
                        return
                    await self._exchange(random, session_id)
                if random.random() < 0.1 and tenant != LIMITED:
                    self.deleted.add(await self._create_or_delete("delete", session_id))
                    own.remove(session_id)
            except _SessionForgotten:
                own.remove(session_id)

    async def _create_or_delete(self, command, session_id="", **body):
        sent_ms = now_ms()
        reply = await self._send(session_id, command, body)
        session_id = session_id or reply["sessionId"]
        if self._forgotten.overlaps(sent_ms, now_ms()):
            self.in_doubt.add(session_id)
        return session_id

    async def _exchange(self, random, session_id):
        inputs = [await self._input(random, session_id, "prompt", streamingBehavior="followUp")]
        if random.random() < 0.3:
            inputs.append(await self._input(random, session_id, random.choice(["steer", "follow_up"])))
            # What was queued just too late for the run waits for the next, so there has to be one.
            inputs.append(await self._input(random, session_id, "prompt", streamingBehavior="followUp"))
        if random.random() < REDACTED_SHARE:  # In the middle of the run.
            first = inputs[0][0]
            data = b64encode(f"{first.path} has {first.card}.".encode()).decode()
            await self._send(session_id, "write_file", {"path": first.path, "data": data})
            await self._send(session_id, "redact", {"text": first.card})
            first.redacted = True
            self.counts["redact"] += 1
        for sent, body in inputs[::2]:
            sent.finished = await self._send(session_id, "prompt", body | {"wait": True})
        for sent, _ in inputs:
            sent.over_ms = now_ms()
        if random.random() < 0.04:
            try:
                await self._send(session_id, "compact", {"wait": True})
            except Refused as refusal:
                if refusal.code not in ("busy", "failed"):
                    raise

    async def _input(self, random, session_id, command, **fields):
        tag = f"t{next(self._ids)}"
        text = f"{tag} {random.choice(PAUSES_MS)} {random.choice(TOOL_PLANS)}".strip()
        self.inputs.append(sent := Sent(session_id, text, now_ms()))
        body = {"message": text, "requestId": tag, "metadata": {"card": sent.card}, **fields}
        sent.accepted, sent.accepted_ms = await self._send(session_id, command, body), now_ms()
        self.counts[command] += 1
        self.counts["runs"] += sent.accepted.get("disposition") == "started"
        return sent, body

    async def _send(self, session_id, command, body):
        subject, body = f"{session_id}.{command}".lstrip("."), {"requestId": f"r{next(self._ids)}"} | body

        async def attempt():
            try:
                return await self._api.request(subject, body, ATTEMPT_S)
            except Refused as refusal:
                if refusal.code != "not_found":
                    raise
                if session_id in self.in_doubt:
                    raise _SessionForgotten from None
                # docs/guarantees.md allows this of a node that has lost its leadership, so it has to pass.
                self.counts["stale reads"] += 1
                raise Refused({"code": "unavailable", "message": refusal.message}) from None

        return await insist(attempt, f"{subject} {body}")


async def insist(attempt, what):
    """Send a request again until it is answered."""
    deadline = time.monotonic() + GIVE_UP_S
    while True:
        try:
            return await attempt()
        except (nats.errors.Error, OSError, Refused, raw.Refusal) as error:
            if isinstance(error, Refused) and error.code != "unavailable":
                error.add_note(what)
                raise
            if time.monotonic() > deadline:
                raise AssertionError(f"No answer in {GIVE_UP_S} s to {what}: {error!r}") from None
        await asyncio.sleep(0.2)
