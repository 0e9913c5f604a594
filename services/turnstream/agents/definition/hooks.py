"""Hooks: a user's functions that watch, change or block what an agent does."""

import copy
import functools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_args

import msgspec
from pydantic import ValidationInfo, field_validator

from turnstream.agents.calling.containment import CallFailed, guarded
from turnstream.agents.calling.context import SessionContext
from turnstream.agents.calling.deps import with_deps
from turnstream.agents.calling.threads import RunInThread, accepts, call
from turnstream.agents.documents.attachments import read_files
from turnstream.agents.tools.results import as_reply, error_reply, plain_json
from turnstream.engine import texts
from turnstream.engine.policy import GUARDS
from turnstream.engine.validation import validate_files
from turnstream.protocol.errors import CommandError, ErrorCode
from turnstream.protocol.events import Outcome
from turnstream.protocol.messages import AssistantMessage, Content, File, TextContent, ToolCall, UserMessage
from turnstream.protocol.tools import DepsT, GuestGone, ToolReply
from turnstream.protocol.wire import JsonObject, valid_text
from turnstream.settings import Seconds, Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
AdvisoryHook = Literal["session_start", "run_end", "session_end"]
Source = (
    Literal["message", "answer", "client_result", "denial", "arguments", "tools", "compaction", "file", "memory"]
    | texts.Source
)

_PARAMETERS = {
    "session_start": ["ctx"],
    "user_prompt_submit": ["ctx", "message"],
    "pre_tool_use": ["ctx", "call"],
    "post_tool_use": ["ctx", "call", "reply"],
    "before_log": ["ctx", "text"],
    "post_answer": ["ctx", "message"],
    "run_end": ["ctx", "outcome"],
    "session_end": ["ctx"],
}


@dataclass(frozen=True)
class HookContext(SessionContext[DepsT]):
    """Where a hook fires. `source` tells `user_prompt_submit` and `before_log` what kind of text they are shown."""

    source: Source = "message"


@dataclass(frozen=True)
class Block:
    """A hook's refusal of a prompt, a call, a result or an answer."""

    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", valid_text(str(self.reason)))


@dataclass(frozen=True)
class AskApproval:
    """A `pre_tool_use` hook's wish that a person decide on the call."""

    reason: str | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.timeout_s is not None and not 0 < self.timeout_s < 1e9:
            raise ValueError("timeout_s must be a positive number of seconds, or None to wait for ever.")
        if self.reason is not None:
            object.__setattr__(self, "reason", valid_text(str(self.reason)))


CallVerdict = Block | AskApproval | ToolReply | None


class Hooks(Settings):
    """Sync or async functions. Returning None changes nothing.

    - `user_prompt_submit(ctx, message)` may return new text, a `UserMessage` or `Block`.
    - `pre_tool_use(ctx, call)` may return new arguments, `Block`, `AskApproval`, or a `ToolReply` in the tool's place.
    - `post_tool_use(ctx, call, reply)` may return whatever a tool may, or `Block`.
    - `before_log(ctx, text)` may return the text to store in its place, or `Block`.
    - `post_answer(ctx, message)` may return new text or `Block`.
    - `session_start(ctx)`, `run_end(ctx, outcome)` and `session_end(ctx)` are advisory.

    One of the first five that raises, or takes longer than `timeout_s`, blocks.
    """

    session_start: Callable[[HookContext], Any] | None = None
    user_prompt_submit: Callable[[HookContext, UserMessage], Any] | None = None
    pre_tool_use: Callable[[HookContext, ToolCall], Any] | None = None
    post_tool_use: Callable[[HookContext, ToolCall, ToolReply], Any] | None = None
    before_log: Callable[[HookContext, str], Any] | None = None
    post_answer: Callable[[HookContext, AssistantMessage], Any] | None = None
    run_end: Callable[[HookContext, Outcome], Any] | None = None
    session_end: Callable[[HookContext], Any] | None = None
    timeout_s: Seconds = 30

    @field_validator(*_PARAMETERS)
    @classmethod
    def _takes_its_arguments(cls, hook: Callable[..., Any] | None, info: ValidationInfo) -> Callable[..., Any] | None:
        parameters = _PARAMETERS[str(info.field_name)]
        if hook is not None and not accepts(hook, len(parameters)):
            raise ValueError(f"Give a function that takes ({', '.join(parameters)})")
        return hook


class HookRunner:
    """Runs an agent's hooks in order. Each is given a copy of what the one before returned."""

    def __init__(self, hooks: Sequence[Hooks] = ()) -> None:
        self._hooks = hooks
        self.names = frozenset(name for name in _PARAMETERS for _ in self._defining(name))

    @classmethod
    def of(cls, hooks: Hooks | Sequence[Hooks]) -> "HookRunner":
        return cls([hooks] if isinstance(hooks, Hooks) else hooks)

    async def notify(self, name: AdvisoryHook, ctx: HookContext, outcome: Outcome | None = None) -> None:
        for hooks in self._defining(name):
            await _run(hooks, name, ctx, *([outcome] if name == "run_end" else []), read=lambda _: None)

    async def user_prompt_submit(self, ctx: HookContext, message: UserMessage) -> UserMessage | Block:
        for hooks in self._defining("user_prompt_submit"):
            read = functools.partial(_read_prompt, message)
            verdict = await _run(hooks, "user_prompt_submit", ctx, copy.deepcopy(message), read=read)
            if isinstance(verdict, Block):
                return verdict
            try:
                message = await _with_new_files_read(verdict, message)
            except CommandError as error:
                return Block(f"The user_prompt_submit hook gave a file that cannot be used. {error.message}")
        return message

    async def pre_tool_use(self, ctx: HookContext, call: ToolCall) -> tuple[JsonObject, CallVerdict]:
        args, asked = call.arguments, None
        for hooks in self._defining("pre_tool_use"):
            shown = msgspec.structs.replace(call, arguments=copy.deepcopy(args))
            verdict = await _run(hooks, "pre_tool_use", ctx, shown, read=functools.partial(_read_call, shown))
            if isinstance(verdict, Block | ToolReply):
                return args, verdict
            args, asked = verdict[0], asked or verdict[1]
        return args, asked

    async def post_tool_use(self, ctx: HookContext, call: ToolCall, reply: ToolReply) -> ToolReply:
        for hooks in self._defining("post_tool_use"):
            read = functools.partial(_read_reply, reply)
            verdict = await _run(hooks, "post_tool_use", ctx, copy.deepcopy(call), copy.deepcopy(reply), read=read)
            if isinstance(verdict, Block):
                return error_reply(f"The tool ran, but its result was withheld: {verdict.reason}")
            reply = verdict
        return reply

    async def before_log(self, ctx: HookContext, text: str) -> str:
        """Raises CommandError. Its message is for whoever sent the text, and is not to be stored."""
        for hooks in self._defining("before_log"):
            verdict = await _run(hooks, "before_log", ctx, text, read=_read_text)
            if isinstance(verdict, Block):
                code: ErrorCode = "failed" if verdict == _failed("before_log") else "invalid_request"
                raise CommandError(code, f"Nothing was stored. {verdict.reason}")
            text = text if verdict is None else verdict
        return text

    async def post_answer(self, ctx: HookContext, message: AssistantMessage) -> str | Block | None:
        text = None
        for hooks in self._defining("post_answer"):
            verdict = await _run(hooks, "post_answer", ctx, copy.deepcopy(message), read=_read_text)
            if isinstance(verdict, Block):
                return verdict
            if verdict is not None:
                others = [block for block in message.content if not isinstance(block, TextContent)]
                text, message = verdict, msgspec.structs.replace(message, content=[*others, TextContent(text=verdict)])
        return text

    def _defining(self, name: str) -> Iterator[Hooks]:
        return (hooks for hooks in self._hooks if getattr(hooks, name) is not None)


async def _run(hooks: Hooks, name: str, ctx: HookContext, *args: Any, read: Callable[[Any], T]) -> T | Block:
    """Run one hook. `read` checks and converts what it returns, unless that is a `Block`."""

    def verdict(value: Any) -> T | Block:
        return value if isinstance(value, Block) else read(value)

    async def work(deps: Any, run: RunInThread) -> T | Block:
        own = replace(ctx, metadata=copy.deepcopy(ctx.metadata), deps=deps)
        return await call(functools.partial(getattr(hooks, name), own, *args), verdict, run)

    # An advisory hook may be the one that reports failures, so it runs even if the deps are what has failed.
    advisory, label = name in get_args(AdvisoryHook), f"The {name} hook of the agent {ctx.agent}"
    try:
        return await guarded(lambda: with_deps(ctx.deps, work, optional=advisory), label, hooks.timeout_s)
    except (CallFailed, GuestGone) as failure:
        cause, said = failure.__cause__, str(failure)
        if cause and name in GUARDS:  # Not even this log may have their text, so it is told only what was raised where.
            said, cause = "".join([f"{type(cause).__name__}\n", *traceback.format_tb(cause.__traceback__)]), None
        log.warning("The %s hook failed: %s", name, said, exc_info=cause, extra={"session_id": ctx.session_id})
        # The cause stays in the worker's log: it may quote the very text that the hook was there to hide.
        return _failed(name)


def _failed(name: str) -> Block:
    return Block(f"The {name} hook failed. The worker's log says why.")


async def _with_new_files_read(changed: UserMessage, before: UserMessage) -> UserMessage:
    """A file that a hook has given other bytes must not keep the text of its old ones.

    A large upload has no bytes in its message, and stays if the hook gives back any file of its name.
    """
    if changed.files == before.files:
        return changed
    known = {file.data: file for file in before.files or ()}
    large = [file for file in before.files or () if not file.data]
    files: list[File] = []
    for file in changed.files or ():
        if upload := next((one for one in large if one.path == file.path or one.name == file.name), None):
            large.remove(upload)
            files.append(msgspec.structs.replace(upload, name=file.name))
        elif file.data in known:
            files.append(file if file.path else msgspec.structs.replace(known[file.data], name=file.name))
        else:
            files += await read_files([file])
    return msgspec.structs.replace(changed, files=files or None)


def _read_prompt(message: UserMessage, value: Any) -> UserMessage:
    content: list[Content]
    match value:
        case None:
            return message
        case str():
            content = [TextContent(text=value), *(b for b in message.content if not isinstance(b, TextContent))]
        case UserMessage():
            content, message = (
                value.content,
                msgspec.structs.replace(message, actor=value.actor, metadata=value.metadata, files=value.files or None),
            )
        case _:
            raise TypeError(f"Return None, text, a UserMessage or Block, not {type(value).__name__}.")
    cleaned = as_reply(ToolReply(content=content))
    blank = all(isinstance(b, TextContent) and not b.text.strip() for b in cleaned.result.content)
    if cleaned.is_error or (blank and not message.files):
        raise ValueError("The prompt must keep some text, an image or a file. Return Block to refuse it.")
    validate_files([file for file in message.files or () if file.data or not file.path])
    changed = msgspec.structs.replace(message, content=cleaned.result.content)
    return msgspec.convert(plain_json(changed), UserMessage)


def _read_text(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError("Return None, text or Block.")
    return value and valid_text(value)


def _read_call(call: ToolCall, value: Any) -> tuple[JsonObject, AskApproval | None] | ToolReply:
    if isinstance(value, ToolReply):
        if value.defer:
            raise TypeError("A hook's ToolReply cannot defer. Let the tool do that.")
        return as_reply(value)
    if value is None or isinstance(value, AskApproval):
        return plain_json(call.arguments), value  # The hook may have edited them in place.
    if isinstance(value, dict):
        return plain_json(value), None
    raise TypeError(f"Return None, a dict of arguments, a ToolReply, Block or AskApproval, not {type(value).__name__}.")


def _read_reply(reply: ToolReply, value: Any) -> ToolReply:
    if value is None:
        return reply
    changed = as_reply(value)
    # Rewording a failure does not make it a success, unless the hook says so with a whole reply.
    return (
        msgspec.structs.replace(changed, is_error=True)
        if reply.is_error and not isinstance(value, ToolReply)
        else changed
    )
