"""For testing your own agents and tools, with no real model."""

import asyncio
import copy
import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Any, ClassVar, Literal

import msgspec
from pydantic import PrivateAttr

from turnstream.agents.definition.capabilities import as_tool
from turnstream.agents.tools.results import as_reply, error_reply, plain_json
from turnstream.clock import system_clock
from turnstream.engine import validation
from turnstream.engine.file_map import NO_FILES
from turnstream.engine.run.files import check_delete, check_write
from turnstream.engine.waiting.timers import timer_for
from turnstream.folders.chunks import chunks_of, joined
from turnstream.folders.files import FolderFiles
from turnstream.folders.folder import Folder, Mounts, mime_type_for
from turnstream.protocol.commands import Schedule, Unschedule
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.events import TimerSet
from turnstream.protocol.files import FileInfo, Files, clean_path
from turnstream.protocol.messages import TextContent, ToolResult, Usage
from turnstream.protocol.tools import Tool, ToolContext, ToolReply, ToolRequest
from turnstream.protocol.wire import JsonObject
from turnstream.providers import Draft, LocalModel, ModelError, ModelRequest

__all__ = ["Call", "Hold", "ModelError", "MovableClock", "RecordingContext", "ScriptedModel", "Stop", "Think"]


class Call:
    """In a script: the model calls a tool."""

    def __init__(self, name: str, /, **args: Any) -> None:
        self.name, self.args = name, args


class Think:
    """In a script: the model reasons."""

    def __init__(self, text: str) -> None:
        self.text = text


class Stop:
    """In a script: the answer counts as cut off by the output limit, as a refusal, or as paused."""

    def __init__(self, reason: Literal["length", "refused", "paused"]) -> None:
        self.reason = reason


class Hold:
    """In a script: the model stops here until `release`, so that a test can act in the middle of an answer."""

    def __init__(self) -> None:
        self._reached, self._released = asyncio.Event(), asyncio.Event()

    async def reached(self, timeout_s: float = 30) -> None:
        await asyncio.wait_for(self._reached.wait(), timeout_s)

    def release(self) -> None:
        self._released.set()


_Step = str | TextContent | Call | Think | Stop | Hold | ModelError | Usage
_Steps = _Step | Sequence[_Step]
_Answer = _Steps | Callable[[ModelRequest], _Steps | Awaitable[_Steps]]


class ScriptedModel(LocalModel):
    """Gives its answers in order, one to each request, and keeps the `requests`.

    An answer is a step or a list of steps: text, `Call`, `Think`, `Stop`, `Hold`, a `ModelError` to raise, or the
    `Usage` to report. It may also be a function of the request that returns one. After the last answer comes `then`,
    for ever, or else an error. Other keywords are those of `Model`, such as `context_window`.
    """

    id: str = "scripted"
    _is_for_tests: ClassVar[bool] = True
    _answers: deque[_Answer] = PrivateAttr()
    _then: _Answer | None = PrivateAttr()
    _requests: list[ModelRequest] = PrivateAttr(default_factory=list)

    def __init__(self, *answers: _Answer, then: _Answer | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._answers, self._then = deque(answers), then

    @property
    def requests(self) -> list[ModelRequest]:
        return self._requests

    def add(self, *answers: _Answer) -> None:
        """Put more answers at the end of the script."""
        self._answers.extend(answers)

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        self._requests.append(msgspec.structs.replace(request, messages=list(request.messages), memo={}))
        number = len(self._requests)
        answer = self._answers.popleft() if self._answers else self._then
        if answer is None:
            raise ModelError("final", f"The script has no answer for request {number}. Add one, or give then=.")
        steps = answer(request) if callable(answer) else answer
        steps = await steps if inspect.isawaitable(steps) else steps
        for position, step in enumerate(steps if isinstance(steps, list | tuple) else [steps], start=1):
            await _play(step, draft, call_id=f"call_{number}_{position}")
        if draft.usage == Usage():
            read = (len(request.system) + sum(len(message.text) for message in request.messages)) // 4 + 1
            written = draft._writer.progress // 4 + 1
            draft.usage = Usage(input=read, output=written, total_tokens=read + written)


async def _play(step: object, draft: Draft, call_id: str) -> None:
    match step:
        case str():
            await draft.say(step)
        case TextContent():
            await draft.add(step)
        case Stop():
            draft.stop_reason = step.reason
        case Think():
            await draft.think(step.text)
        case Call():
            await draft.call(step.name, step.args, id=call_id)
        case Hold():
            step._reached.set()
            await step._released.wait()
        case Usage():
            draft.usage = step
        case ModelError():
            raise step
        case _:
            raise ModelError("final", f"A script cannot hold a {type(step).__name__}. Use text, Call, Think or Hold.")


class MovableClock:
    """For `serve(clock=)`: it runs as the real clock does, and a test can move it ahead.

    Timers and the deadlines of waits and approvals follow it. The timeouts of tools and models do not.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._ahead_ms = round(start.timestamp() * 1000) - system_clock() if start else 0

    def __call__(self) -> int:
        """Now, in Unix ms."""
        return system_clock() + self._ahead_ms

    def advance(self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0) -> None:
        by = timedelta(seconds=seconds, minutes=minutes, hours=hours, days=days)
        if by < timedelta():
            raise ConfigError("The clock moves only ahead. To begin earlier, give MovableClock a start.")
        self._ahead_ms += by // timedelta(milliseconds=1)


class _FolderInMemory(Folder):
    def __init__(self) -> None:
        self.files, self._contents = NO_FILES, dict[str, bytes]()

    def put(self, path: str, data: bytes, mime_type: str, if_hash: str | None = None) -> FileInfo:
        check_write(self.files, path, len(data), if_hash)
        file = FileInfo(path=path, hash=sha256(data).hexdigest(), size=len(data), mime_type=mime_type, seq=0)
        self.files, self._contents[file.hash] = self.files.with_file(path, file), data
        return file

    async def find(self, path: str) -> FileInfo | None:
        return self.files.get(path)

    async def list(self, prefix: str) -> list[FileInfo]:
        return self.files.listed(prefix)

    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        return chunks_of(self._contents[file.hash][offset:][:length])

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], mime_type: str, if_hash: str | None = None
    ) -> FileInfo:
        return self.put(path, await joined(chunks), mime_type, if_hash)

    async def delete(self, path: str, if_hash: str | None = None) -> None:
        check_delete(self.files, path, if_hash)
        self.files = self.files.with_file(path, None)


class RecordingContext(ToolContext):
    """A `ToolContext` with no session behind it. It keeps what a tool does with it.

    That is its `updates`, `entries`, `timers` (by id) and nested `calls`, which go to `tools`. Its `files` are in
    memory, and begin as those that you give by path.
    """

    def __init__(
        self,
        *,
        tools: Iterable[Callable[..., Any] | Tool] = (),
        metadata: JsonObject | None = None,
        idempotency_key: str = "test-key",
        deps: Any = None,
        tenant: str | None = None,
        files: Mapping[str, bytes | str] | None = None,
    ) -> None:
        super().__init__(
            ToolRequest(
                session_id="test-session",
                run_id="test-run",
                tool_call_id="test-call",
                args={},
                idempotency_key=idempotency_key,
                metadata=metadata or {},
                wait_id="test-wait",
                tenant=tenant,
            )
        )
        self.deps = deps
        self.updates: list[ToolResult] = []
        self.entries: list[tuple[str, Any]] = []
        self.timers: dict[str, TimerSet] = {}
        self.calls: list[tuple[str, JsonObject]] = []
        self._tools = {tool.spec.name: tool for tool in map(_local, tools)}
        self._folder = _FolderInMemory()
        for path, data in (files or {}).items():
            self._folder.put(clean_path(path), data.encode() if isinstance(data, str) else data, mime_type_for(path))

    @property
    def files(self) -> Files:
        return FolderFiles(Mounts(self._folder, {}))

    async def run(self, tool: Callable[..., Any] | Tool, /, **args: Any) -> ToolReply:
        """Call a tool as a worker would: the arguments are checked, and a failure is an error reply.

        The changes that a failed call has made to files are undone.
        """
        before = self._folder.files
        reply = await _local(tool).invoke(plain_json(args), self)
        if reply.is_error:
            self._folder.files = before
        return reply

    async def progress(self, update: str | ToolResult) -> None:
        self.updates.append(as_reply(update).result)

    async def call(self, name: str, /, **args: Any) -> ToolReply:
        self.calls.append((name, plain_json(args)))
        if name not in self._tools:
            return error_reply(f"There is no tool named {name}.")
        nested = copy.copy(self)  # It shares the records.
        nested.tool_call_id += f"/{len(self.calls)}"
        nested.idempotency_key += f"/{len(self.calls)}"
        return await nested.run(self._tools[name], **args)

    async def append_entry(self, custom_type: str, data: Any) -> None:
        self.entries.append((custom_type, plain_json(data)))

    async def _send_command(self, command: Schedule | Unschedule) -> JsonObject:
        validation.validate(command)
        if isinstance(command, Unschedule):
            self.timers.pop(command.timer_id, None)
            return {}
        self.timers[command.timer_id] = timer = timer_for(command, system_clock())
        return {"dueAt": timer.due_at}


def _local(value: object) -> Tool:
    if not isinstance(tool := as_tool(value), Tool):
        raise ConfigError("A RemoteTool needs NATS. Give a function of the same name in its place.")
    return tool
