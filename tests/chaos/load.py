"""Callers on plain NATS, who keep their own record of what they were told."""

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import dataclass

import nats.errors

from tests.store import raw
from tests.support.stack import Refused

ATTEMPT_S = 5
GIVE_UP_S = 150
TOOL_PLANS = ["", "", "", "plain", "plain", "once", "nested", "plain once", "plain plain nested"]
PAUSES_MS = [0, 0, 0, 20, 20, 100, 400]


@dataclass
class Sent:
    session_id: str
    text: str
    accepted: dict
    finished: dict | None = None


class Load:
    def __init__(self, api):
        self._api, self._ids = api, itertools.count(1)
        self.sessions, self.inputs, self.counts = [], [], Counter()

    async def converse(self, random, done):
        """One caller. It comes back to its older sessions, which by then are archived."""
        own = []
        while not done():
            if not own or random.random() < 0.25:
                own.append((await self._send("create", {}))["sessionId"])
                self.sessions.append(own[-1])
            session_id = random.choice(own)
            for _ in range(random.randint(3, 12)):
                if not done():
                    await self._exchange(random, session_id)

    async def _exchange(self, random, session_id):
        waits = [await self._input(random, session_id, "prompt", streamingBehavior="followUp")]
        if random.random() < 0.3:
            await self._input(random, session_id, random.choice(["steer", "follow_up"]))
            # What was queued just too late for the run waits for the next, so there has to be one.
            waits.append(await self._input(random, session_id, "prompt", streamingBehavior="followUp"))
        for sent, body in waits:
            sent.finished = await self._send(f"{session_id}.prompt", body | {"wait": True})
        if random.random() < 0.04:
            try:
                await self._send(f"{session_id}.compact", {"wait": True})
            except Refused as refusal:
                if refusal.code not in ("busy", "failed"):
                    raise

    async def _input(self, random, session_id, command, **fields):
        tag = f"t{next(self._ids)}"
        text = f"{tag} {random.choice(PAUSES_MS)} {random.choice(TOOL_PLANS)}".strip()
        body = {"message": text, "requestId": tag, **fields}
        sent = Sent(session_id, text, await self._send(f"{session_id}.{command}", body))
        self.inputs.append(sent)
        self.counts[command] += 1
        self.counts["runs"] += sent.accepted.get("disposition") == "started"
        return sent, body

    async def _send(self, subject, body):
        body = {"requestId": f"r{next(self._ids)}"} | body
        return await insist(lambda: self._api.request(subject, body, ATTEMPT_S), f"{subject} {body}")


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
