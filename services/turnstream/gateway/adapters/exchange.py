"""A conversation as front ends show it.

An *exchange* is one input with its whole answer: a message pair of the AI SDK, or a task of A2A. The answer is a list
of *steps*, one for each model call, and a step is a list of blocks: prose or calls.
"""

from dataclasses import dataclass, field
from typing import Literal

from turnstream.gateway.adapters.from_user import Attachment, UserInput, present
from turnstream.protocol.messages import INCOMPLETE_WORDS
from turnstream.protocol.wire import JsonObject

_UNANSWERED: dict[str | None, str] = {"aborted": "The approval was cancelled.", "expired": "The approval expired."}


@dataclass
class Prose:
    kind: Literal["text", "thinking"]
    text: str = ""
    done: bool = False
    commentary: bool = False


@dataclass
class Approval:
    """`decision` is None while it is open. `why` is why it was asked for, and `reason` is the approver's.

    `again` is whether the call was approved before, and has changed since.
    """

    id: str
    why: str | None = None
    decision: str | None = None
    reason: str | None = None
    again: bool = False

    @property
    def refused(self) -> bool:
        return self.decision not in (None, "approved")

    @property
    def explanation(self) -> str | None:
        """The approver's reason, or what ended an approval that nobody answered."""
        return self.reason or _UNANSWERED.get(self.decision)


@dataclass
class Wait:
    id: str
    kind: str
    expires_at: int | None = None


@dataclass
class Result:
    """`value` is set if the front end gave the result, and is what it gave."""

    text: str
    images: tuple[Attachment, ...] = ()
    is_error: bool = False
    value: object = None


@dataclass
class Call:
    """`text` is the JSON of the arguments, as far as it has been written. `wait` is set only while the call waits."""

    id: str
    name: str
    text: str = ""
    done: bool = False
    args: JsonObject = field(default_factory=dict)
    wait: Wait | None = None
    approval: Approval | None = None
    child_id: str | None = None
    answered_by_user: bool = False
    result: Result | None = None
    nested: dict[str, "Call"] = field(default_factory=dict)  # Its own open calls, which no front end is shown.
    kind: Literal["call"] = "call"

    @property
    def innermost(self) -> list["Call"]:
        """The calls that it is held up by: itself, or those that it has made."""
        return [inner for call in self.nested.values() for inner in call.innermost] or [self]

    @property
    def asks(self) -> str | None:
        """What the call needs of the user now: `approval`, `question`, or `client` for a tool of the front end."""
        return self.wait.kind if self.wait and self.wait.kind in ("approval", "question", "client") else None

    @property
    def request(self) -> str:
        """What the user is asked, in a sentence."""
        if self.asks == "question":
            return str(self.args.get("question", ""))
        why = self.approval and self.approval.why
        return f"May the agent call {self.name}?" + (f" {why}" if why else "")


Block = Prose | Call


@dataclass
class OutputFile:
    """A file in `/outputs`, as an answer last wrote it. `call` is the one whose result came with it, if any."""

    path: str
    file: Attachment
    call: Call | None = None


CallOwners = dict[str, frozenset[str]]
"""For each call's id that a front end has, the ids of the exchanges, or of the messages, under which it has it."""


@dataclass
class Step:
    """A `broken` step failed or was aborted. If the model is asked again, the new step takes its place and its id.

    Two kinds of step are no model call: one with `steer` is a message that joined the run, and a `relayed` one holds
    the call for which a sub-agent or a durable tool needs the user.
    """

    id: str
    blocks: list[Block] = field(default_factory=list)
    state: Literal["streaming", "done", "broken"] = "streaming"
    incomplete: str | None = None
    citations: list[JsonObject] = field(default_factory=list)
    steer: UserInput | None = None
    relayed: bool = False

    @property
    def calls(self) -> list[Call]:
        return [block for block in self.blocks if isinstance(block, Call)]

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "text")

    @property
    def answer_text(self) -> str:
        """The text without commentary."""
        return "".join(block.text for block in self.blocks if block.kind == "text" and not block.commentary)

    @property
    def metadata(self) -> JsonObject:
        """What a protocol has no field of its own for."""
        return present(citations=self.citations or None, incomplete=self.incomplete)


@dataclass
class Exchange:
    """`id` is the input's, and `ending` is its `input_finished`.

    `boundary` is the point just before it, if a rewind can go there. `spoken` is false for the message of a timer or a
    sub-agent, which the user did not write and is not shown. A whole chat shares one `call_owners`, if its front end
    needs each call's id to be unique beyond one answer.
    """

    id: str
    user_input: UserInput
    updated_at: int
    boundary: int | None = None
    spoken: bool = True
    queued: bool = False
    steps: list[Step] = field(default_factory=list)
    ending: JsonObject | None = None
    rating: JsonObject | None = None  # The `score` and `comment` that this user last gave it.
    outputs: dict[str, OutputFile] = field(default_factory=dict)
    call_owners: CallOwners | None = field(default=None, repr=False, compare=False)

    @property
    def answer_id(self) -> str:
        return f"{self.id}-answer"

    @property
    def outcome(self) -> str | None:
        return self.ending["outcome"] if self.ending else None

    @property
    def error(self) -> str:
        in_general = INCOMPLETE_WORDS.get(self.incomplete or "", "The agent could not answer.")
        return (self.ending or {}).get("errorMessage") or in_general

    @property
    def incomplete(self) -> str | None:
        """Why the answer that it ended with is not whole."""
        return self.steps[-1].incomplete if self.ending and self.steps else None

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.calls]

    @property
    def shown_steps(self) -> list[Step]:
        """A broken step is left out until it is known to be the last."""
        return [step for step in self.steps if step.state != "broken" or self.ending]

    @property
    def asking(self) -> list[Call]:
        return [call for call in self.calls if call.asks]

    def files_of(self, call: Call) -> tuple[Attachment, ...]:
        return tuple(output.file for output in self.outputs.values() if output.call is call)

    @property
    def closing_outputs(self) -> list[OutputFile]:
        """The outputs that no call wrote, such as the backend's. They are shown when the answer has ended."""
        return [output for output in self.outputs.values() if self.ending and not output.call]

    def is_paused(self, *, beside_other_waits: bool = True) -> bool:
        """Whether the user is needed, and no call is running. Other calls may be waiting for a job or a sub-agent."""
        if self.ending or not self.steps or self.steps[-1].state != "done" or not (asking := self.asking):
            return False
        asking_children = {call.child_id for call in asking} - {None}
        return all(
            call.asks or (call.wait and (beside_other_waits or call.child_id in asking_children))
            for outer in self.calls
            if not outer.result
            for call in outer.innermost
        )
