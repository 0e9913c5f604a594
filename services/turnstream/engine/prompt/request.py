"""The one place that turns any context into messages that any provider accepts.

The log cannot be edited, so every repair is made here, the same way on each request. What comes out begins and ends
with the user's side, pairs each call with one result, has distinct call ids, and holds nothing empty.
"""

import re
from collections import deque
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine.prompt.tokens import clip_tokens, failed, file_share, files_limit
from turnstream.engine.state import Entry
from turnstream.protocol.events import WithheldKind
from turnstream.protocol.limits import MAX_IMAGES
from turnstream.protocol.messages import (
    AnswerPart,
    AssistantContent,
    AssistantMessage,
    BashExecutionMessage,
    BranchSummaryMessage,
    CompactionSummaryMessage,
    Content,
    File,
    ImageContent,
    ModelMessage,
    ProviderStep,
    TextContent,
    ThinkingContent,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    parts_of,
    with_parts,
)
from turnstream.protocol.wire import encode

MAX_IMAGE_CHARS = 24_000_000
_GAP = "[Messages are left out here: the provider kept refusing them.]"
_NO_TEXT = "Your answer had no text. Give your answer now."


class Part(NamedTuple):
    """Something that can be withheld from a model: the message with this seq, or its images, PDFs or thinking."""

    what: WithheldKind
    seq: int


class Target(Struct, frozen=True):
    """Who is asked. `preamble` stands for the server, instructions and tools, to which signed thinking is bound."""

    api: str
    model: str
    agent: str
    preamble: str
    images: bool
    result_limit: int
    withheld: frozenset[Part] = frozenset()
    pdf: bool = True


class RequestBuilder:
    """Builds a session's requests. It repeats no work while the context only grows, and is safe to throw away."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.memo: dict[Any, Any] = {}  # The provider's own: the messages as it last spelled them.
        self._restart([])

    def _restart(self, context: list[Entry]) -> None:
        self._context: list[Entry] = []
        self._messages: list[ModelMessage] = []
        self._call_ids: set[str] = set()
        self._open_steps: dict[str, int] = {}  # The provider's calls that await a result, and the place of each.
        self._images_from = _first_with_images(context, self.target)
        self._gap = False  # Messages were withheld since the last one, and the model has yet to be told.
        self._digest, self._hashed = sha256(self.target.preamble.encode()), 0

    def build(self, context: list[Entry]) -> list[ModelMessage]:
        done = len(self._context)
        # Lists compare by identity first, so this is quick.
        if context[:done] != self._context or any(images_of(new) or pdfs_of(new) for new in context[done:]):
            self._restart(context)
        index = len(self._context)
        while index < len(context):
            index = self._add(context, index)
        self._context = context
        last = self._messages[-1] if self._messages else None
        if self._gap:
            self._drop_open_steps()
            return [*self._messages, _user_text(_GAP)]
        if not last or (isinstance(last, AssistantMessage) and not last.paused):
            self._drop_open_steps()
            return [*self._messages, _user_text("Continue.")]
        return self._messages.copy()

    def binding_of(self, answer: Iterable[AssistantContent]) -> str | None:
        """What to keep with the answer to the last request. Only signed thinking needs anything."""
        signed = any(isinstance(block, ThinkingContent) and block.thinking_signature for block in answer)
        return self._binding() if signed else None

    def _binding(self) -> str:
        for message in self._messages[self._hashed :]:
            self._digest.update(encode(_as_bound(message)))
        self._hashed = len(self._messages)
        return self._digest.hexdigest()[:16]

    def _add(self, context: list[Entry], index: int) -> int:
        """Add the entry at this index, with its results if it has calls. Returns the next index."""
        entry, message = context[index], context[index].message
        limit = self.target.result_limit
        match message:
            case AssistantMessage(incomplete=str(why)) if _is_asked_again(context, index):
                # The model starts afresh: if it went on from a cut, the rest would pass for the whole answer.
                if why == "empty":
                    self._add_user(_user_text(_NO_TEXT))
            case AssistantMessage():
                return index + 1 if failed(message) else self._add_answer(context, index, message)
            case _ if self._withholds("messages", entry):
                self._gap = True
            case UserMessage():
                said = replace(message, content=_labelled(self._content(entry, index), message.actor))
                self._add_user(self._with_files(said, entry, index) if message.files else said, entry.memory)
            case BashExecutionMessage() if not message.exclude_from_context:
                ending = "It was cancelled." if message.cancelled else f"Exit code: {message.exit_code}."
                shown = clip_tokens(f"$ {message.command}\n{message.output}", limit)
                self._add_user(_user_text(f"I ran a shell command.\n{shown}\n{ending}"), entry.memory)
            case CompactionSummaryMessage():
                request = f"\n\nThe request then in progress:\n{clip_tokens(entry.request, limit // 4)}"
                summary = f"Summary of the conversation so far:\n{message.summary}"
                self._add_user(_user_text(summary + request if entry.request else summary), entry.memory)
            case BranchSummaryMessage():
                self._add_user(
                    _user_text(f"Summary of a path that was tried from here, and left:\n{message.summary}"),
                    entry.memory,
                )
        return index + 1

    def _with_files(self, message: UserMessage, entry: Entry, index: int) -> UserMessage:
        """Only PDFs stay in `files`. Text goes as text, which every model takes, and before the words about it."""
        takes_pdf = self.target.pdf and index >= self._images_from and not self._withholds("files", entry)
        texts: list[str] = []
        share = file_share(message.files or (), files_limit(self.target.result_limit))
        for file in message.files or ():
            name = encode(file.name).decode()
            if not file.data:
                texts.append(f"[The file {name} is attached. {file.text}]\n")
                continue
            if file.path:
                texts.append(f"[The file {name} is also saved as {file.path} ({file.size:,} bytes).]\n")
            if not file.is_pdf:
                note = f" {file.extracted.note}" if file.extracted and file.extracted.note else ""
                texts += [f"[The file {name}:{note}]\n{clip_tokens(file.text, share)}", "\n[End of the file.]\n"]
            elif not takes_pdf:
                texts.append(f"[The PDF file {name} is left out here: you cannot be sent it.]\n")
        content = [*(TextContent(text=text) for text in texts), *message.content]
        return replace(message, content=content, files=(pdfs_of(entry) or None) if takes_pdf else None)

    def _withholds(self, what: WithheldKind, entry: Entry) -> bool:
        return (what, entry.seq) in self.target.withheld

    def _add_user(self, message: UserMessage, memory: str = "") -> None:
        """The memory and the note of a gap join the message, since some servers refuse two of the user's in a row."""
        if memory:
            message = replace(message, content=[TextContent(text=memory), *message.content])
        if self._gap:
            message, self._gap = replace(message, content=[TextContent(text=_GAP), *message.content]), False
        self._drop_open_steps()
        self._messages.append(message)

    def _drop_open_steps(self) -> None:
        """Once anyone else has spoken, a provider refuses a call of its own that has no result."""
        for place in set(self._open_steps.values()):
            answer = self._messages[place]
            assert isinstance(answer, AssistantMessage)
            steps = [step for step in answer.provider_steps or () if step.call_id not in self._open_steps]
            self._messages[place] = replace(answer, provider_steps=steps or None)
        self._open_steps = {}

    def _pairs_up(self, step: ProviderStep) -> bool:
        """Note a step of the answer being added. False for a result whose call is not sent."""
        if step.call_id:
            self._open_steps[step.call_id] = len(self._messages)
        return not step.result_of or self._open_steps.pop(step.result_of, None) is not None

    def _add_result_alone(self, entry: Entry, index: int) -> None:
        """A result whose call is withheld is still worth reading, but no provider takes it as a result."""
        assert isinstance(entry.message, ToolResultMessage)
        if not self._withholds("messages", entry):
            heading = _user_text(f"A tool {'failed' if entry.message.is_error else 'returned'}:")
            self._add_user(replace(heading, content=heading.content + self._shortened(entry, index)))

    def _add_answer(self, context: list[Entry], index: int, answer: AssistantMessage) -> int:
        end, results = index + 1, {}
        while end < len(context) and isinstance(result := context[end].message, ToolResultMessage):
            results[result.tool_call_id] = end
            end += 1
        if self._withholds("messages", context[index]):
            self._gap = True
            for place in results.values():
                self._add_result_alone(context[place], place)
            return end

        own = (answer.api, answer.model) == (self.target.api, self.target.model)
        thinks = (
            own
            and not self._withholds("thinking", context[index])
            and (answer.binding is None or answer.binding == self._binding())
        )
        # What a provider did itself goes back to it alone. Like thinking, it is withheld if the provider refuses it.
        takes_steps = own and answer.agent == self.target.agent and not self._withholds("thinking", context[index])
        blocks: list[AnswerPart] = []
        replies = []
        for block in parts_of(answer):
            if isinstance(block, ProviderStep):
                if takes_steps:
                    blocks.append(block)
            elif isinstance(block, ToolCall):
                call = self._distinct_call(block, context[index].seq, signed=own)
                blocks.append(call)
                replies.append(self._result(call, context, results.get(block.id)))
            elif isinstance(block, ThinkingContent):
                if thinks and (block.thinking.strip() or block.thinking_signature):
                    blocks.append(block)
            elif block.text.strip():
                blocks.append(block if takes_steps or not block.text_signature else replace(block, text_signature=None))
        if all(isinstance(block, ThinkingContent) for block in blocks):
            return end
        if answer.agent != self.target.agent:
            blocks = [block for block in blocks if not isinstance(block, ThinkingContent)]
            blocks.insert(0, TextContent(text=f"[The agent {answer.agent} answered:]\n"))
        if self._gap or not self._messages:
            words, self._gap = _GAP if self._gap else "Continue.", False
            self._add_user(_user_text(words))
        if not takes_steps:
            self._drop_open_steps()
        sent = with_parts(
            answer, [part for part in blocks if not isinstance(part, ProviderStep) or self._pairs_up(part)]
        )
        self._messages += [replace(sent, agent_version=None, request_hash=None), *replies]
        if answer.paused and not (takes_steps and answer.api != "openai-chat") and _is_asked_again(context, index):
            self._add_user(_user_text("Continue."))  # Only the model that paused goes on unasked.
        return end

    def _distinct_call(self, call: ToolCall, seq: int, *, signed: bool) -> ToolCall:
        call_id = call.id
        while call_id in self._call_ids:  # The dialect knows which ids its server takes, and maps the others.
            call_id = "call_" + sha256(f"{seq}:{call_id}".encode()).hexdigest()[:24]
        self._call_ids.add(call_id)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"
        signature = call.thought_signature if signed else None
        return ToolCall(id=call_id, name=name, arguments=call.arguments, thought_signature=signature)

    def _result(self, call: ToolCall, context: list[Entry], index: int | None) -> ToolResultMessage:
        content: list[Content] = [TextContent(text="(No result.)")]
        is_error = True
        if index is not None and isinstance(result := context[index].message, ToolResultMessage):
            is_error = result.is_error
            if self._withholds("messages", context[index]):
                content = [TextContent(text="[The result is left out here: the provider kept refusing it.]")]
            else:
                content = self._shortened(context[index], index)
        return ToolResultMessage(
            tool_call_id=call.id, tool_name=call.name, content=content, is_error=is_error, timestamp=0
        )

    def _shortened(self, entry: Entry, index: int) -> list[Content]:
        content = self._content(entry, index)
        text = "\n".join(block.text for block in content if isinstance(block, TextContent))
        if (shown := clip_tokens(text, self.target.result_limit)) != text:
            content = [TextContent(text=shown), *(block for block in content if isinstance(block, ImageContent))]
        return [*content, TextContent(text=f"\n\n{entry.memory}")] if entry.memory else content

    def _content(self, entry: Entry, index: int) -> list[Content]:
        message = entry.message
        assert isinstance(message, UserMessage | ToolResultMessage)
        blind = not self.target.images or index < self._images_from or self._withholds("images", entry)
        content: list[Content] = [
            TextContent(text="[An image is left out here.]") if blind and isinstance(block, ImageContent) else block
            for block in message.content
            if isinstance(block, ImageContent) or block.text.strip()
        ]
        return content or [TextContent(text="(No text.)" if getattr(message, "files", None) else "(Empty.)")]


class RequestCache:
    """What a worker keeps from one of a session's requests for the next. It is safe to throw away."""

    def __init__(self) -> None:
        self._builder: RequestBuilder | None = None

    def builder_for(self, target: Target) -> RequestBuilder:
        if not self._builder or self._builder.target != target:
            self._builder = RequestBuilder(target)
        return self._builder

    def binding_of(self, answer: Iterable[AssistantContent]) -> str | None:
        return self._builder.binding_of(answer) if self._builder else None


def _is_asked_again(context: list[Entry], index: int) -> bool:
    """Whether the model was asked again after this answer, or is being asked now, with nothing said in between."""
    return index + 1 == len(context) or isinstance(context[index + 1].message, AssistantMessage)


def _as_bound(message: ModelMessage) -> ModelMessage:
    """A binding must come out the same on a worker that lacks the newer fields, and after a step has been dropped."""
    if not isinstance(message, AssistantMessage):
        return message
    content = [TextContent(text=block.text) if isinstance(block, TextContent) else block for block in message.content]
    usage = replace(message.usage, estimated=False)
    return replace(message, content=content, usage=usage, incomplete=None, provider_steps=None, passed_over=None)


def _first_with_images(context: list[Entry], target: Target) -> int:
    """The place from which images and PDFs are sent. Those before it have made way for newer ones.

    Moving it changes the request's prefix, which costs the prompt cache and all signed thinking. So once a limit is
    passed, images that the model has seen go until half of the limit is free.
    """
    sent: deque[tuple[int, int, int]] = deque()  # The place of each entry with images, their count and their size.
    first = answered_at = count = chars = 0
    for index, entry in enumerate(context):
        if entry.message.role == "assistant" and entry.tokens:
            answered_at = index
        elif any(attached := (images_of(entry) if target.images else [], pdfs_of(entry) if target.pdf else [])):
            sent.append((index, len(attached[0]), sum(len(one.data) for kind in attached for one in kind)))
            count, chars = count + sent[-1][1], chars + sent[-1][2]
            if count <= MAX_IMAGES and chars <= MAX_IMAGE_CHARS:
                continue
            while sent and max(count / MAX_IMAGES, chars / MAX_IMAGE_CHARS) > (0.5 if sent[0][0] < answered_at else 1):
                place, dropped, dropped_chars = sent.popleft()
                first, count, chars = place + 1, count - dropped, chars - dropped_chars
    return first


def images_of(entry: Entry) -> list[ImageContent]:
    if isinstance(entry.message, UserMessage | ToolResultMessage):
        return [block for block in entry.message.content if isinstance(block, ImageContent)]
    return []


def pdfs_of(entry: Entry) -> list[File]:
    if isinstance(entry.message, UserMessage) and entry.message.files:
        return [file for file in entry.message.files if file.is_pdf]
    return []


def _labelled(content: list[Content], actor: str | None) -> list[Content]:
    if not actor:
        return content
    label = f"[{' '.join(actor.split())}]:"
    if isinstance(content[0], TextContent):
        return [TextContent(text=f"{label} {content[0].text}"), *content[1:]]
    return [TextContent(text=label), *content]


def _user_text(text: str) -> UserMessage:
    return UserMessage(content=[TextContent(text=text)], input_id="", timestamp=0)
