"""A history's messages, in the order and the form that a session has."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from turnstream.engine.commands.imported.blocks import Block, Result, blocks_of, call_of, result_of
from turnstream.engine.commands.imported.fields import Unusable, object_in, objects_in, text_in
from turnstream.engine.commands.imported.libraries import chat_messages
from turnstream.engine.state import NO_USAGE
from turnstream.engine.validation import validate, validate_files, validate_image
from turnstream.protocol import commands as cmd
from turnstream.protocol import messages as msg
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_IMAGES, MAX_NAME_CHARS
from turnstream.protocol.wire import JsonObject

IMPORTED_API = "imported"
"""The `api` of an imported answer. No model has it, so none is sent such an answer's thinking."""

_MAX_JOINED_BLOCKS = 128  # Joining copies an answer, so without a limit its cost would grow with the square.
_CONTENT_FIELDS = ("content", "tool_calls", "function_call", "refusal")
_LABELS = ("role", "type", "id", "name", "status", "model", "createdAt", "created_at", "timestamp", "metadata")


class _Turn:
    """A user's message, or an answer with its results. A result that was stored late still joins its answer."""

    def __init__(self, first: msg.UserMessage | msg.AssistantMessage) -> None:
        self.first = first
        self.results: list[msg.ToolResultMessage] = []


class History:
    """`instructions` are the command's, then those of system messages. The service has yet to read the `files`."""

    def __init__(self, command: cmd.Create) -> None:
        self._agent = command.agent
        self._turns: list[_Turn] = []
        self._system = [command.instructions or ""]
        self._open_calls: dict[str, tuple[msg.ToolCall, _Turn]] = {}
        for index, stored in enumerate(command.messages or ()):
            try:
                for message in chat_messages(stored):
                    self._add(message)
            except (Unusable, CommandError) as error:
                code = error.code if isinstance(error, CommandError) else "invalid_request"
                raise CommandError(code, f"`messages[{index}]` cannot be taken. {str(error).rstrip('.')}.") from None
        self.files = self._files()
        self.instructions = "\n\n".join(dict.fromkeys(text for text in self._system if text.strip()))
        validate(cmd.SetInstructions(instructions=self.instructions))

    def stamped(self, now_ms: int, new_input_id: Callable[[], str]) -> Iterator[msg.ModelMessage]:
        files = iter(self.files)
        for turn in self._turns:
            if isinstance(first := turn.first, msg.UserMessage):
                first = replace(first, input_id=new_input_id(), files=[next(files) for _ in first.files or ()] or None)
            yield replace(first, timestamp=now_ms)
            yield from (replace(result, timestamp=now_ms) for result in turn.results)

    def replace_all(self, messages: Sequence[msg.ModelMessage], instructions: str) -> None:
        """Take these in place of what `stamped` gave."""
        self._turns, self.instructions = [], instructions
        for message in messages:
            if isinstance(message, msg.ToolResultMessage):
                self._turns[-1].results.append(message)
            else:
                self._turns.append(_Turn(message))
        self.files = self._files()

    def _files(self) -> list[msg.File]:
        return [file for turn in self._turns for file in getattr(turn.first, "files", None) or ()]

    def _add(self, message: JsonObject) -> None:
        if (role := message["role"]) not in ("system", "developer", "user", "assistant", "tool", "function"):
            raise Unusable(f"Its role, {role!r:.40}, is none of system, user, assistant and tool")
        _refuse_unread_content(message)
        if role == "function":
            name = text_in(message, "name")
            call_id = next((call.id for call, _ in reversed(self._open_calls.values()) if call.name == name), name)
            self._add_result(result_of(message | {"tool_call_id": call_id}))
        elif role == "tool" and "tool_call_id" in message:
            self._add_result(result_of(message))
        elif role in ("system", "developer"):
            self._system += [block.text for block in _only(blocks_of(message.get("content")), msg.TextContent)]
        elif role == "assistant":
            self._add_assistants(message)
        else:
            blocks = blocks_of(message.get("content"))
            if role == "tool" and not all(isinstance(block, Result | msg.ProviderStep) for block in blocks):
                raise Unusable("`tool_call_id` must be text")
            for result in [block for block in blocks if isinstance(block, Result)]:
                self._add_result(result)
            said = [block for block in blocks if not isinstance(block, Result)]
            self._add_user(said, text_in(message, "name", default=""))

    def _add_user(self, blocks: Sequence[Block], name: str = "") -> None:
        files = [block for block in blocks if isinstance(block, msg.File)]
        validate_files(files)
        unsent = [block.data for block in blocks if isinstance(block, msg.ProviderStep)]
        content = _content([block for block in blocks if not isinstance(block, msg.File | msg.ProviderStep)])
        if content or files:
            said = msg.UserMessage(
                content=content,
                files=files or None,
                actor=name[:MAX_NAME_CHARS] or None,
                metadata={"parts": unsent} if unsent else None,
                input_id="",
                timestamp=0,
            )
            self._turns.append(_Turn(said))
        elif any(part["type"].startswith("data-") for part in unsent):
            raise Unusable("It has only data parts, which no model reads. Turn them into text, or leave it out")

    def _add_assistants(self, message: JsonObject) -> None:
        """An assistant's message is several answers if it holds results, as those of a vendor's own tools."""
        model, parts = text_in(message, "model", default="unknown"), list[Block]()
        for block in self._answer_blocks(message):
            if isinstance(block, Result):
                self._add_answer(parts, model)
                self._add_result(block)
                parts = []
            else:
                parts.append(block)
        self._add_answer(parts, model)

    def _answer_blocks(self, message: JsonObject) -> list[Block | Result]:
        calls = list(map(call_of, objects_in(message, "tool_calls")))
        if message.get("function_call"):
            calls.append(call_of({"id": f"call_{len(self._turns)}", "function": object_in(message, "function_call")}))
        thoughts = [message.get("reasoning_content") or message.get("reasoning")]
        blocks: list[Block | Result] = [msg.ThinkingContent(thinking=one) for one in thoughts if isinstance(one, str)]
        listed = {call.id for call in calls}  # LangChain has each call among the blocks too.
        blocks += [b for b in blocks_of(message.get("content")) if not (isinstance(b, msg.ToolCall) and b.id in listed)]
        return [*blocks, *blocks_of(text_in(message, "refusal", default="")), *calls]

    def _add_answer(self, blocks: list[Block], model: str) -> None:
        if not (parts := _only(blocks, msg.AnswerPart)):
            return
        calls = [part for part in parts if isinstance(part, msg.ToolCall)]
        if len({call.id for call in calls}) < len(calls):
            raise Unusable("Two of its tool calls have the same id. Give each its own")
        answer = msg.AssistantMessage(
            content=[],
            api=IMPORTED_API,
            model=model[:MAX_NAME_CHARS],
            agent=self._agent,
            usage=NO_USAGE,
            stop_reason="toolUse" if calls else "stop",
            timestamp=0,
        )
        if begun := self._answer_that_goes_on(calls):
            answer, parts = replace(begun, stop_reason=answer.stop_reason), msg.parts_of(begun) + parts
            self._turns[-1].first = msg.with_parts(answer, parts)
        else:
            self._turns.append(_Turn(msg.with_parts(answer, parts)))
        self._open_calls |= {call.id: (call, self._turns[-1]) for call in calls}

    def _answer_that_goes_on(self, calls: list[msg.ToolCall]) -> msg.AssistantMessage | None:
        """Some programs store each block of one answer as a message: its thinking, its words, and each of its calls."""
        last = self._turns[-1] if self._turns else None
        if not last or last.results or not isinstance(answer := last.first, msg.AssistantMessage):
            return None
        if len(answer.content) >= _MAX_JOINED_BLOCKS or {c.id for c in calls} & {c.id for c in answer.tool_calls}:
            return None
        return answer if calls or not (answer.text or answer.tool_calls) else None

    def _add_result(self, result: Result) -> None:
        if result.call_id not in self._open_calls:
            raise Unusable(f"It is the result of {result.call_id!r:.80}, which is no open call of an earlier answer")
        call, turn = self._open_calls.pop(result.call_id)
        blocks = [_text_if_plain(block) if isinstance(block, msg.File) else block for block in result.blocks]
        content = _content([block for block in blocks if not isinstance(block, msg.File)])
        turn.results.append(
            msg.ToolResultMessage(
                tool_call_id=call.id, tool_name=call.name, content=content, is_error=result.is_error, timestamp=0
            )
        )
        if files := [block for block in blocks if isinstance(block, msg.File)]:  # A result cannot hold files.
            self._add_user([*files, msg.TextContent(text=f"[These files are from the result of {call.name}.]")])


def _refuse_unread_content(message: JsonObject) -> None:
    """A message that would come out empty may have its words in a field of some other program's."""
    if media := next((name for name in ("audio", "images") if message.get(name)), None):
        raise Unusable(f"It holds `{media}`. Put a transcript or a description in `content`, and leave `{media}` out")
    if not any(name in message for name in _CONTENT_FIELDS):
        unread = [name for name, value in message.items() if value and name not in (*_LABELS, "tool_call_id")]
        if unread:
            raise Unusable(f"It has no `content`, and `{unread[0][:60]}` is not read. Put its words in `content`")


def _text_if_plain(file: msg.File) -> msg.TextContent | msg.File:
    validate_files([file])
    return file if file.is_pdf or "\ufffd" in (text := file.text) or "\0" in text else msg.TextContent(text=text)


def _content(blocks: Sequence[Block | Result]) -> list[msg.Content]:
    images = [block for block in blocks if isinstance(block, msg.ImageContent)]
    if len(images) > MAX_IMAGES:
        raise CommandError("too_large", f"It has {len(images)} images; the limit is {MAX_IMAGES}. Split it.")
    for image in images:
        validate_image(image)
    return _only(blocks, msg.Content)


def _only(blocks: Sequence[Block | Result], kinds: Any) -> list[Any]:
    if odd := next((block for block in blocks if not isinstance(block, kinds)), None):
        kind = getattr(odd, "type", type(odd).__name__.lower())
        raise Unusable(f"A {kind} block has no place there. Move it, or leave it out")
    return list(blocks)
