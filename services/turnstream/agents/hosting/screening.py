"""The door to a model: whatever a user wrote, and each result, passes the hooks of the agent that will read it.

`user_prompt_submit` takes a message, so every other kind of text is shown to it as one.
"""

import dataclasses
from copy import deepcopy
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from turnstream.agents.definition.hooks import Block, HookContext, HookRunner, Source
from turnstream.agents.tools.results import error_reply
from turnstream.engine.state import Resolution
from turnstream.engine.waiting.children import UNFINISHED
from turnstream.engine.waiting.waits import DENIED
from turnstream.protocol.errors import CommandError, TurnstreamError
from turnstream.protocol.messages import Content, TextContent, ToolCall, UserMessage, text_of
from turnstream.protocol.page_context import page_context_of
from turnstream.protocol.tools import ToolReply
from turnstream.protocol.wire import encode

T = TypeVar("T")


class Blocked(TurnstreamError):
    """`user_prompt_submit` refused a text. The reason is for its author, and not for a model, since it may quote it."""


class Screen:
    def __init__(self, hooks: HookRunner, ctx: HookContext, now_ms: int) -> None:
        self._hooks, self._ctx, self._now_ms = hooks, ctx, now_ms

    async def input(self, message: UserMessage, call: ToolCall | None) -> UserMessage | Block:
        """With `call`, the message is a line of ours and then a sub-agent's answer, which is that call's result."""
        if call:
            heading, _, answer = message.text.partition("\n")
            reply = await self.result(call, ToolReply(content=answer, is_error=answer.startswith(UNFINISHED)))
            images = [block for block in reply.result.content if not isinstance(block, TextContent)]
            message = replace(message, content=[TextContent(text=f"{heading}\n{reply.text}"), *images])
        # The input may be one that waits in a queue, and not the one that the run is answering.
        ctx = dataclasses.replace(self._ctx, page_context=deepcopy(page_context_of(message.metadata)))
        return await self._hooks.user_prompt_submit(ctx, message)

    async def result(self, call: ToolCall, reply: ToolReply) -> ToolReply:
        reply = await self._hooks.post_tool_use(self._ctx, call, reply)
        return error_reply("The result was withheld: a post_tool_use hook cannot defer.") if reply.defer else reply

    async def resolution(self, call: ToolCall, given: Resolution) -> ToolReply:
        """The result of a call that has waited."""
        content, denied = given.result.content, given.source == "denial"
        try:
            content = await self._submit(content, given.source, given.actor) if given.source else content
        except Blocked as blocked:
            notice = f"{DENIED} The reason was withheld." if denied else "The user's reply was withheld by a hook."
            return ToolReply(content=notice, details={"blocked": str(blocked)}, is_error=True)
        if denied:
            return error_reply(f"{DENIED} Reason: {text_of(content)}")
        reply = ToolReply(content=content, details=given.result.details, is_error=given.is_error)
        return await self.result(call, reply)

    async def text(self, text: str, source: Source) -> str:
        """Raises Blocked."""
        return text_of(await self._submit([TextContent(text=text)], source))

    async def upload(self, content: list[Content]) -> list[Content]:
        """What a file tool is about to show of a user's files."""
        try:
            return await self._submit(content, "file")
        except Blocked:
            raise CommandError("forbidden", "This part of the user's files was withheld by a hook.") from None

    async def from_files(self, reply: ToolReply) -> ToolReply:
        """The result of a tool that has read files. It may be data for a script, which added words would spoil."""
        try:
            content = await self.upload(reply.result.content)
        except CommandError as refusal:
            return error_reply(refusal.message)
        return reply if _only_adds(reply.result.content, content) else replace(reply, content=content)

    async def imported(self, message: UserMessage) -> UserMessage:
        """A message of an imported history. It has had its answer, so words that are only added are left out."""
        verdict = await self._hooks.user_prompt_submit(dataclasses.replace(self._ctx, source="history"), message)
        if isinstance(verdict, Block):
            return withheld(message)
        return message if _only_adds(message.content, verdict.content) and verdict.files == message.files else verdict

    async def json(self, value: T, kind: Any, source: Source) -> T:
        """Raises Blocked. A hook may mask parts of the JSON. Words that it only adds around it are ignored."""
        shown = encode(value).decode()
        if shown in (changed := await self.text(shown, source)):
            return value
        try:
            masked: T = msgspec.json.decode(changed, type=kind)
        except msgspec.DecodeError:
            raise Blocked(f"The user_prompt_submit hook left the {source} as JSON that cannot be used.") from None
        return masked

    async def _submit(self, content: list[Content], source: Source, actor: str | None = None) -> list[Content]:
        message = UserMessage(content=content, input_id="", actor=actor, timestamp=self._now_ms)
        verdict = await self._hooks.user_prompt_submit(dataclasses.replace(self._ctx, source=source), message)
        if isinstance(verdict, Block):
            raise Blocked(verdict.reason or "Blocked.")
        return verdict.content


def withheld(message: UserMessage) -> UserMessage:
    return replace(message, content=[TextContent(text="[This message was withheld by a hook.]")], files=None)


def _only_adds(before: list[Content], after: list[Content]) -> bool:
    return text_of(before) in text_of(after) and all(isinstance(one, TextContent) or one in after for one in before)
