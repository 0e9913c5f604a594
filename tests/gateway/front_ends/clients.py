"""The protocols' own clients. Those in JavaScript run in one Node process, `clients.js`."""

import asyncio
import itertools
import json
import subprocess
import threading
import uuid
from concurrent.futures import Future
from pathlib import Path

from a2a import types as a2a
from a2a.helpers import new_data_part

from tests.support.waiting import until

HERE = Path(__file__).parent


class ClientError(Exception):
    pass


class Node:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(["node", "clients.js"], cwd=HERE, encoding="utf-8", **pipes)
        self._ids, self._replies = itertools.count(), {}
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self):
        for line in self.process.stdout:
            reply = json.loads(line)
            if (future := self._replies.pop(reply["id"])).set_running_or_notify_cancel():
                future.set_result(reply)

    async def call(self, client, method, *args):
        future = self._replies[request_id := next(self._ids)] = Future()
        request = {"id": request_id, "client": client, "method": method, "args": args}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = await asyncio.wait_for(asyncio.wrap_future(future), 30)
        if "error" in reply:
            raise ClientError(reply["error"])
        return reply.get("value")


class _Client:
    def __init__(self, node, number):
        self._node, self._number = node, number

    def call(self, method, *args):
        """The call begins at once, and can be awaited later."""
        return asyncio.ensure_future(self._node.call(self._number, method, *args))

    async def shows(self, text):
        async def is_shown():
            return (await self.said())[-1:] == [("assistant", text)]

        await until(is_shown, what=repr(text), timeout_s=30)


class Chat(_Client):
    """What `useChat` wraps."""

    async def settled(self, responses):
        """The client once it has read so many responses, all without fault."""

        async def look():
            seen = await self.call("look")
            return seen if len(seen["finishes"]) >= responses and seen["status"] in ("ready", "error") else None

        seen = await until(look, what=f"response {responses}")
        assert (seen.get("error"), seen.get("invalid"), len(seen["finishes"])) == (None, None, responses)
        return seen

    async def say(self, text, **more):
        await self.call("sendMessage", {"text": text, **more})
        seen = await self.call("look")
        assert (seen.get("error"), seen.get("invalid")) == (None, None)
        return seen

    async def is_streaming(self):
        return (await self.call("look"))["status"] == "streaming"

    async def decide(self, part, approved, **more):
        await self.call("addToolApprovalResponse", {"id": part["approval"]["id"], "approved": approved, **more})

    async def said(self):
        return ui_texts((await self.call("look"))["messages"])


def ui_texts(messages):
    return [(m["role"], "".join(part["text"] for part in m["parts"] if part["type"] == "text")) for m in messages]


def tool_parts(messages):
    return [part for message in messages for part in message["parts"] if "toolCallId" in part]


class Thread(_Client):
    """AG-UI's HttpAgent."""

    async def run(self, **parameters):
        """The run's events. The client checks their order, and warns of what it does not know."""
        await self.call("runOnce", parameters)
        seen = await self.call("look")
        assert seen["warnings"] == []
        return seen["events"]

    async def say(self, content, **parameters):
        await self.call("addMessage", user_message(content))
        return await self.run(**parameters)

    async def resume(self, interrupts, *payloads):
        pairs = zip(interrupts, payloads, strict=True)
        return await self.run(resume=[{"interruptId": i["id"], "status": "resolved", "payload": p} for i, p in pairs])

    async def messages(self):
        return (await self.call("look"))["messages"]

    async def said(self):
        spoken = [m for m in await self.messages() if m["role"] in ("user", "assistant")]
        return [(message["role"], message["content"]) for message in spoken if message.get("content")]


def user_message(content):
    return {"id": uuid.uuid4().hex, "role": "user", "content": content}


def a2a_message(*contents, **fields):
    parts = [
        a2a.Part(text=one) if isinstance(one, str) else new_data_part(one) if isinstance(one, dict) else one
        for one in contents
    ]
    return a2a.SendMessageRequest(
        message=a2a.Message(message_id=uuid.uuid4().hex, role="ROLE_USER", parts=parts, **fields)
    )


class Task:
    """An A2A task, as its client puts it together."""

    def __init__(self):
        self.id = self.context_id = self.status = None
        self.artifacts = {}

    async def read(self, stream):
        async for event in stream:
            if event.HasField("task"):
                self.id, self.context_id, self.status = event.task.id, event.task.context_id, event.task.status
                self.artifacts = {one.artifact_id: list(one.parts) for one in event.task.artifacts}
            elif event.HasField("status_update"):
                self.status = event.status_update.status
            else:
                update = event.artifact_update
                before = self.artifacts[update.artifact.artifact_id] if update.append else []
                self.artifacts[update.artifact.artifact_id] = [*before, *update.artifact.parts]
        return self

    @property
    def text(self):
        return "".join(part.text for part in self.artifacts.get("answer", ()))

    @property
    def state(self):
        return a2a.TaskState.Name(self.status.state).removeprefix("TASK_STATE_")
