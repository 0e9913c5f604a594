"""The state of a run, with its inputs and its calls."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct

from turnstream.engine.file_map import NO_FILES, FileChange, FileMap
from turnstream.protocol.commands import AbortQueue, ClientTool
from turnstream.protocol.events import (
    ApprovalRequested,
    ApprovalResolved,
    InputFinished,
    Outcome,
    WaitEnded,
    WaitStarted,
)
from turnstream.protocol.files import CHANGING_FILE_TOOLS, FILE_TOOLS, FileInfo
from turnstream.protocol.formats import since
from turnstream.protocol.messages import (
    AssistantMessage,
    Message,
    ThinkingLevel,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from turnstream.protocol.wire import JsonObject, encode

Phase = Literal["outside", "between", "answering", "answered"]
"""Where a run is: outside the loop; in it, between turns; awaiting the model; or past its answer, in the calls."""

NO_USAGE = Usage()


class Input(Struct, frozen=True):
    message: UserMessage
    screened: bool = False
    size_bytes: int = 0  # What it takes of the queues' room.
    call: ToolCall | None = None  # If it is the answer of a sub-agent in the background: the call that started that.

    @classmethod
    def queued(cls, message: UserMessage, *, screened: bool = False) -> "Input":
        return cls(message, screened, len(encode(message)))

    @property
    def id(self) -> str:
        return self.message.input_id


class InNotes(Struct, frozen=True, rename="camel", omit_defaults=True):
    """A part of the state that notes hold as it is. Its fields are therefore a part of the stored format."""


class Resolution(InNotes, frozen=True):
    """The result that a waiting call is given."""

    result: ToolResult
    is_error: bool = False
    actor: str | None = None
    # A user wrote it, or the user's page did, so it has to pass `user_prompt_submit`. A denial is only its reason.
    source: Annotated[Literal["answer", "client_result", "denial"] | None, since(1)] = None

    @property
    def answer(self) -> tuple[ToolResult, bool]:
        """What makes two resolutions the same, whoever sent them."""
        return self.result, self.is_error


def wait_id_of(event: ApprovalRequested | ApprovalResolved | WaitStarted | WaitEnded) -> str:
    return event.wait_id if isinstance(event, WaitStarted | WaitEnded) else event.approval_id


class Meaning(InNotes, frozen=True):
    """What a tool makes of its arguments: the fingerprints of its schema's rules, and of each parameter's default."""

    since_format: ClassVar[int] = 1

    rules: str
    defaults: dict[str, str]


ValueForm = Literal["text", "json", "details"]
"""Where a result has the value that its tool gave: as its text, as JSON in its text, or as its `details`."""


class EndedCall(Struct, frozen=True):
    """What is kept of a nested call, to answer its caller if that runs again."""

    id: str
    request: str  # The fingerprint of the tool's name and the arguments.
    shown: str  # The same in words.
    result: ToolResult
    is_error: bool
    ended_at: int
    form: ValueForm | None = None
    changed_files: dict[str, FileInfo | None] = {}


_PAGE = 256


class EndedCalls(Struct, frozen=True):
    """A list in pages, so that adding to it copies little."""

    pages: tuple[tuple[EndedCall, ...], ...] = ()

    def __len__(self) -> int:
        return (len(self.pages) - 1) * _PAGE + len(self.pages[-1]) if self.pages else 0

    def __getitem__(self, position: int) -> EndedCall:
        return self.pages[position // _PAGE][position % _PAGE]

    def __iter__(self) -> Iterator[EndedCall]:
        return chain.from_iterable(self.pages)

    def plus(self, call: EndedCall) -> "EndedCalls":
        if len(self) % _PAGE:
            return EndedCalls((*self.pages[:-1], (*self.pages[-1], call)))
        return EndedCalls((*self.pages, (call,)))


class MemoryLook(Struct, frozen=True):
    """From its look with this `number` on, a durable tool saw its memory at `seq`. With no `memory_id` it had none."""

    number: int
    memory_id: str | None
    seq: int


class MemoryChange(Struct, frozen=True):
    """A call's change with this `number` to a path, which it sent to this memory after so many `conflicts`."""

    path: str
    number: int
    memory_id: str
    conflicts: int


class Call(Struct, frozen=True):
    """`args` are what the tool is to get. A hook or an approver may have made them differ from `model_args`."""

    id: str
    name: str
    args: JsonObject
    model_args: JsonObject
    idempotency_key: str
    parent: str | None = None
    begun: bool = False
    entries: int = 0
    wait: ApprovalRequested | WaitStarted | None = None  # While it is open.
    wait_bytes: int = 0  # The size of that wait's `data`.
    approved: bool = False
    meaning: Meaning | None = None  # Of its tool, when the approval was asked for.
    edited: bool = False  # By an approver.
    newly_edited: bool = False  # By the latest approver, so the hooks have yet to see the arguments.
    ran_changed: bool = False  # It has ended, after running with other arguments than the model's.
    hooked: bool = False  # The result of its wait must go through the hooks.
    ended_wait_id: str | None = None
    resolution: Resolution | None = None  # It came before the wait began, or has yet to go through the hooks.
    file_changes: tuple[FileChange, ...] = ()  # Made before it began to wait, and to be logged with its result.
    changed_files: dict[str, FileInfo | None] = {}  # What a nested call, and the calls within it, have logged.
    files_at_start: FileMap = NO_FILES
    memory_looks: tuple[MemoryLook, ...] = ()
    memory_changes: tuple[MemoryChange, ...] = ()
    started_at: int = 0
    form: ValueForm | None = None
    nested: int = 0  # How many calls it has made.
    ended: EndedCalls = EndedCalls()  # Those of them that have ended, in that order.
    durable: bool = False  # It has made calls as a durable tool.
    parked: bool = False  # It can go on only when one of its calls does.
    result: ToolResult | None = None
    is_error: bool = False
    result_seq: int = 0

    @property
    def is_idle(self) -> bool:
        """Whether it is open, and needs no worker."""
        return bool(self.wait or self.parked)

    @property
    def awaits_approval(self) -> bool:
        return isinstance(self.wait, ApprovalRequested)


class Run(Struct):
    id: str
    agent: str
    guest_token: str | None = None
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    traceparent: str | None = None
    client_tools: tuple[ClientTool, ...] = ()
    output_schema: JsonObject | None = None
    instructions: str | None = None

    prompt: Input | None = None  # Accepted, and not yet in the conversation.
    unanswered: tuple[str, ...] = ()  # In the conversation, and not yet finished.
    request: str = ""  # The text of the unanswered inputs, which a compaction keeps word for word.
    request_seq: int = 0
    asked_at: int = 0  # When the first of the unanswered inputs was accepted.
    outcome: Outcome = "completed"
    failure: InputFinished | None = None  # Set only in `State.failed_run`.

    phase: Phase = "outside"
    messages: tuple[Message, ...] = ()  # Since agent_start.
    answer: AssistantMessage | None = None
    answer_seq: int = 0
    answer_is_final: bool = False
    calls: dict[str, Call] = {}  # Those of the last answer, and the nested calls that are open.
    nested_calls: int = 0  # In this turn.
    nested_bytes: int = 0  # Of their arguments and results.
    batch_key: str = ""  # Names the last answer. The idempotency keys of its calls begin with it.
    whole_result_tokens: int | None = None  # Set if the model has the file tools. It gets a preview of a larger result.

    output: Any = None
    has_output: bool = False  # Whether the last answer gave output, since `output` may itself be None.
    output_refusals: int = 0  # Since an input last finished.
    output_problem: str = ""

    turns: int = 0  # Since an input last finished.
    all_turns: int = 0
    input_usage: Usage = NO_USAGE

    follows: str | None = None  # Its origin, if that is not the run itself.
    unattended: bool = False  # What it works on came from an earlier run, and not from a caller.
    start_at: int = 0

    retry_attempt: int = 0
    retry_at: int = 0
    failing_since: int = 0  # When the first of these retries was scheduled.
    compacted: bool = False  # Since the last good answer.
    recovering: bool = False  # From an overflow.
    compaction_failed: bool = False

    abort: AbortQueue | None = None
    suspended: bool = False
    interrupted: bool = False
    losses: int = 0  # Workers lost since the run last made progress.

    @property
    def origin(self) -> str:
        """The run that a caller started, and whose budget this one uses."""
        return self.follows or self.id

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.result is None and call.parent is None]

    @property
    def runnable_calls(self) -> list[Call]:
        """The open calls that do not wait, less those that have to come after another.

        A model that changes files expects its calls to take effect in order. So each call after such a change waits for
        it to be logged, and the change itself waits for the file tools before it.
        """
        runnable, has_read = list[Call](), False
        for call in self.open_calls:
            changes = self.whole_result_tokens is not None and call.name in CHANGING_FILE_TOOLS
            if not call.is_idle and not (changes and has_read):
                runnable.append(call)
            if changes:
                break
            has_read |= call.name in FILE_TOOLS
        return runnable
