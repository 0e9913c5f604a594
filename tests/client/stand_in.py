"""An api service that a test directs, for the losses and races that real services make only by chance."""

import base64
import json

from turnstream.protocol.subjects import Subjects

SESSION = "s1"
USAGE = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0}


def answer(text="", **fields):
    content = [{"type": "text", "text": text}] if text else []
    fixed = {"role": "assistant", "timestamp": 1, "api": "local", "model": "m", "agent": "a", "stopReason": "pending"}
    return fixed | {"content": content, "usage": USAGE} | fields


def error(code, message="Refused."):
    return {"error": {"code": code, "message": message}}


class StandIn:
    """`replies[command]` are used up in turn, and None stays silent. Reads are answered from `log` and `state`."""

    def __init__(self, nc, namespace):
        self.nc, self.subjects = nc, Subjects(namespace)
        self.requests, self.headers, self.replies = [], [], {}
        self.log, self.state, self.blobs = [], {}, {}

    async def start(self):
        self._subscription = await self.nc.subscribe(f"{self.subjects.namespace}.api.>", cb=self._respond)
        await self.nc.flush()
        return self

    async def stop(self):
        await self._subscription.unsubscribe()
        await self.nc.flush()

    def bodies(self, command):
        return [body for name, body in self.requests if name == command]

    def commit(self, type="turn_start", **fields):
        self.log.append({"type": type, "sessionId": SESSION, "time": 1, "seq": len(self.log) + 1, **fields})
        return self.log[-1]

    def stub(self, event):
        ref, data = f"blob{len(self.blobs)}", json.dumps(event).encode()
        self.blobs[ref] = data
        return {key: event[key] for key in ("type", "sessionId", "seq", "time")} | {"ref": ref, "size": len(data)}

    async def announce(self, *events):
        for event in events:
            await self.nc.publish(self.subjects.live(SESSION, event["type"]), json.dumps(event).encode())
        await self.nc.flush()

    async def _respond(self, message):
        command, body = message.subject.rpartition(".")[2], json.loads(message.data)
        self.requests.append((command, body))
        self.headers.append(message.headers or {})
        reply = self.replies[command].pop(0) if self.replies.get(command) else getattr(self, command)(**body)
        if reply is not None:
            await self.nc.publish(message.reply, json.dumps(reply).encode())

    def get_events(self, after=0, limit=1000):
        return {"events": self.log[after:][: min(limit, 3)], "head": len(self.log)}

    def get_state(self):
        empty = {name: [] for name in ("steering", "followUp", "inputIds", "pendingApprovals")}
        fixed = {"sessionId": SESSION, "agent": "a", "hash": "h", "status": "idle", "closed": False, "boundary": True}
        return fixed | empty | {"seq": len(self.log), "usage": USAGE} | self.state

    def get_blob(self, ref, offset=0):
        if ref not in self.blobs:
            return error("not_found")
        return {"data": base64.b64encode(self.blobs[ref][offset : offset + 50]).decode(), "size": len(self.blobs[ref])}
