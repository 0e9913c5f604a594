"""Callers. Each sends a request again, under the same `requestId`, until it has an answer that is final."""

import asyncio
import json
from base64 import b64encode
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from tests.simulation import files, redaction
from tests.simulation.loop import Process
from tests.simulation.network import Connection
from tests.simulation.tenancy import TENANT_OF_KEY
from turnstream.bus.core import Bus, NoAnswer
from turnstream.protocol.errors import CommandError
from turnstream.store.lifecycle.importing import import_session
from turnstream.store.lifecycle.rebuild import rebuild_catalog

RESEND_AFTER_S = 4
KEYS = ("red", "green", "blue")
MOVES = {
    "prompt": 22,
    "steer": 6,
    "follow_up": 6,
    "append_entry": 5,
    "answer": 8,
    "abort": 5,
    "create": 6,
    "fork": 5,
    "compact": 4,
    "rewind": 4,
    "get_events": 3,
    "delete": 3,
    "list": 2,
    "import": 2,
    "resume_pending": 1,
    "abort_retry": 1,
    "clear_queue": 1,
    "close": 1,
    "rebuild": 1,
    "retry": 2,
}
LASTING_MOVES = {"answer": 8, "schedule": 8, "unschedule": 1, "adopt": 6}
FILE_MOVES = {"write_file": 24, "upload": 12, "delete_file": 8, "read_file": 12}
PATHS = ("/one", "/two", "/folder/three")
TIMERS = ("one", "two", "three")


@dataclass
class Request:
    session_id: str
    command: str
    body: dict
    replies: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    times: list = field(default_factory=list)
    """When each copy was sent, and when each answer came."""

    @property
    def span(self):
        return self.times[0], self.times[-1]


class Caller:
    def __init__(self, world, name):
        self._world, self._rng = world, world.rng
        self.process = Process(world.loop, name)
        self._bus = Bus(Connection(world.network, self.process))

    async def open(self):
        await self._bus.open()
        return self

    async def read(self, session_id, command, **body):
        return await self._send(Request(session_id, command, body))

    async def current_state(self, session_id):
        """A state that has every acknowledged command. A deposed leader may answer with an older one."""
        replies = [reply for one in self._world.requests if one.session_id == session_id for reply in one.replies]
        acknowledged = max((reply.get("seq", 0) for reply in replies), default=0)
        while (state := await self.read(session_id, "get_state"))["seq"] < acknowledged:
            await asyncio.sleep(0.3)
        return state

    async def write(self, session_id, command, **body):
        """The reply, or None after a refusal."""
        world = self._world
        request = Request(session_id, command, body | {"requestId": f"request-{len(world.requests)}"})
        world.requests.append(request)
        copies = 2 if world.faults.strike("requests sent twice at once") else 1
        return (await asyncio.gather(*(self._send(request) for _ in range(copies))))[0]

    async def _send(self, request):
        subject = ".".join(filter(None, ("turnstream.api", request.session_id, request.command)))
        while True:
            request.times.append(sent_at := self._world.loop.now)
            with suppress(NoAnswer):
                reply = json.loads(
                    await self._bus.request(subject, json.dumps(request.body).encode(), None, RESEND_AFTER_S)
                )
                request.times.append(self._world.loop.now)
                if "error" not in reply:
                    request.replies.append(reply)
                    return reply
                # A deposed leader has not heard of the newest sessions, or agents.
                asked = {"not_found": "CATALOG", "unknown_agent": "REGISTRY"}.get(reply["error"]["code"])
                may_be_stale = asked and sent_at < self._world.server.streams[f"TURNSTREAM_{asked}"].deposed_until
                if reply["error"]["code"] != "unavailable" and not may_be_stale:
                    request.refusals.append(reply["error"])
                    return None
            self._world.faults.counts["requests resent"] += 1
            await asyncio.sleep(0.3)

    def logs_that_hold(self, text):
        history = self._world.history
        return [one for one in history.session_ids if text.encode() in b"".join(history.commits(one))]

    async def redact_now_and_then(self, known, until):
        text, replacement = redaction.COMMON
        while self._world.loop.now < until:
            await asyncio.sleep(self._rng.uniform(0.2, 3))
            if known:
                await self.write(self._rng.choice(known), "redact", text=text, replacement=replacement)

    async def answer_pending(self, session_id, allow=True):
        state = await self.read(session_id, "get_state") or {}
        for wait in (*state.get("pendingApprovals", ()), *state.get("waits", ())):
            if wait.get("kind") != "agent" and not (self._world.scripted and "expiresAt" in wait):
                await self.answer(session_id, wait, allow)

    async def answer(self, session_id, wait, allow=True):
        if "approvalId" in wait:
            await self.write(session_id, "approve", approvalId=wait["approvalId"], allow=allow)
        else:
            content = f"result-{len(self._world.requests)}"
            await self.write(session_id, "resolve", waitId=wait["waitId"], content=content)

    async def improvise(self, known, until):
        """`known` are the sessions that all callers share."""
        rng, moves = self._rng, Counter(MOVES) + Counter(LASTING_MOVES if self._world.lasting else ())
        moves += Counter(FILE_MOVES if self._world.has_files else ())
        while self._world.loop.now < until:
            known[:] = [one for one in known if one in self._world.history.session_ids]  # A restore removes some.
            move = rng.choices(list(moves), moves.values())[0] if known else "create"
            among = [one for one in known if move in FILE_MOVES and self._has_workspace(one)] or known
            session_id = rng.choice(among[-4:]) if known else ""
            reply = await self._move(move, session_id)
            if move in ("create", "fork", "adopt") and reply and reply["sessionId"] not in known:
                known.append(reply["sessionId"])
            if move == "delete" and session_id in known:
                known.remove(session_id)
            await asyncio.sleep(rng.choice((0, 0.02, 0.3, 1, 4)))

    def _has_workspace(self, session_id):
        return b'"agent":"filing"' in self._world.history.commits(session_id)[0]

    async def _move(self, move, session_id):
        rng, world = self._rng, self._world
        label, body = f"label-{len(world.requests)}", {}
        if move in ("prompt", "abort", "compact", "rewind", "close", "delete", "resume_pending", "retry"):
            body["wait"] = rng.random() < 0.2
        match move:
            case "create":
                agents = ("default", "hooked", *(agent.name for agent in world.special_agents * 3))
                session_id, body = "", {"name": label, "agent": rng.choice(agents)}
                body |= {"key": rng.choice(KEYS)} if rng.random() < 0.6 else {}
                if world.has_tenants:
                    body["tenant"] = TENANT_OF_KEY.get(body["key"]) if "key" in body else rng.choice("ab")
            case "prompt" | "steer" | "follow_up":
                body["message"] = f"{label} {'and so on ' * rng.choice((0, 0, 10, 60))}"
                if move == "prompt":
                    body |= rng.choice(({}, {"agent": "hooked"}, *({"streamingBehavior": one} for one in _QUEUES)))
                    body |= {"tools": [{"name": "browse"}]} if world.lasting and rng.random() < 0.3 else {}
            case "schedule":
                when = {"afterS": rng.choice((0, 0.5, 3, 10, 1_800))} if rng.random() < 0.97 else {"cron": "* * * * *"}
                body = {"timerId": rng.choice(TIMERS), "message": f"timer-{label}", **when}
                body["cancelOnInput"] = rng.random() < 0.2
            case "unschedule":
                body["timerId"] = rng.choice(TIMERS)
            case "adopt":  # From now on, callers treat a child as they do any other session.
                children = [one for one in world.history.session_ids if one.startswith(("helper-", "junior-"))]
                return {"sessionId": children[-1]} if children else None
            case "write_file" | "upload" | "delete_file" | "read_file":
                return await self._file_move(move, session_id, label)
            case "append_entry":
                body = {"customType": "note", "data": label}
            case "abort":
                body["queue"] = rng.choice(("keep", "clear", "continue"))
            case "delete":
                body["includeForks"] = rng.random() < 0.3
            case "fork" | "rewind":
                records = world.history.records(session_id)
                body["seq"] = rng.choice([1, *(one.fields["seq"] for one in records if one.type == "agent_settled")])
                if move == "rewind":
                    body["summarize"] = rng.random() < 0.5
                elif rng.random() < 0.3:
                    del body["seq"]
            case "answer":
                return await self.answer_pending(session_id, allow=rng.random() < 0.8)
            case "get_events":
                return await self.read(session_id, move, limit=20)
            case "list":
                return await self.read("", move)
            case "import":
                commits = world.history.commits(session_id)
                if b"session_deleted" not in commits[-1]:
                    export = commits + files.exported(world.history, session_id)
                    self._administer(lambda store: import_session(store, export, lambda _: None))
                return None
            case "rebuild":
                return self._administer(lambda store: rebuild_catalog(store, lambda _: None))
        if body.get("wait"):  # It may wait for an approval that only this caller would give.
            self._world.waiters.append(asyncio.create_task(self.write(session_id, move, **body)))
            return await asyncio.sleep(0)
        return await self.write(session_id, move, **body)

    async def _file_move(self, move, session_id, label):
        rng, world = self._rng, self._world
        records = world.history.records(session_id)
        versions = [one.fields for one in records if one.type == "file_written"]
        version = rng.choice(versions[-4:]) if versions else {"path": PATHS[0], "hash": "", "seq": 1}
        if move == "read_file":
            at = {"seq": version["seq"]} if rng.random() < 0.5 else {}
            reply = await self.read(session_id, move, path=version["path"], **at)
            if reply and "data" in reply:  # One that is too large for a message only says where to fetch it.
                world.file_reads.append((session_id, version["path"], reply))
            return None
        actor = f"{self.process.name}-{label}"  # Another caller may take the same label during an upload.
        body = {"path": version["path"] if move == "delete_file" else rng.choice(PATHS), "actor": actor}
        body |= {"ifHash": version["hash"] * (version["path"] == body["path"])} if rng.random() < 0.3 else {}
        # Some contents come again, and share a blob. Some have the text that is redacted.
        data = rng.choice((f"{label}. ", f"{label} is done. ", "The same. ")).encode() * rng.choice((2, 2, 150))
        if move == "write_file":
            body["data"] = b64encode(data).decode()
        elif move == "upload":
            upload = {}
            for index, piece in enumerate((data[: len(data) // 2], data[len(data) // 2 :])):
                piece = {"index": index, "data": b64encode(piece).decode()}
                if not (stored := await self.read(session_id, "put_piece", **piece, **upload)):
                    return None
                upload = {"upload": stored["upload"]}
            if rng.random() < 0.2:  # The upload is given up.
                return None
            move, body = "write_file", body | upload | {"size": len(data)}
        return await self.write(session_id, move, **body)

    def _administer(self, job):
        """As the command line does, on a store of its own choosing, and with no second try."""

        async def attempt(store):
            with suppress(CommandError):
                await job(store)

        if hosts := [host for host in self._world.hosts if host.store and not host.dead]:
            host = self._rng.choice(hosts)
            host.spawn(attempt(host.store))


_QUEUES = ("steer", "followUp")
