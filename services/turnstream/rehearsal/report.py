"""What a rehearsal finds."""

from typing import Any, Literal

from msgspec import UNSET, Struct, field

from turnstream.protocol.messages import Incomplete, Usage
from turnstream.protocol.wire import JsonObject, Wire

Kind = Literal["tool", "arguments", "output", "text"]
Verdict = Literal["approved", "denied", "edited", "liked", "disliked"]


class Call(Wire, frozen=True, kw_only=True):
    """A model's tool call. An old one has its approver's `verdict`, with any `reason` and `corrected` arguments.

    A new one has a `problem` if its tool would refuse it.
    """

    name: str
    arguments: JsonObject
    verdict: Verdict | None = None
    reason: str | None = None
    corrected: JsonObject | None = None
    problem: str | None = None


class Decision(Wire, frozen=True, kw_only=True):
    """What a model answered. `output` is absent unless it gave valid typed output, and `problem` says why not."""

    calls: list[Call]
    text: str = ""
    output: Any = UNSET
    problem: str | None = None
    incomplete: Incomplete | None = None


class Change(Wire, frozen=True, kw_only=True):
    """An answer that the new agent gives otherwise. `seq` is that of the old answer's `message_end`.

    `tool` names the first tool whose calls differ. `drops_approved` says that an approved call is no longer made.
    """

    session_id: str
    seq: int
    kind: Kind
    before: Decision
    after: Decision
    verdict: Verdict | None = None
    tool: str | None = None
    drops_approved: bool = False
    judge_says: str | None = None


class Repeat(Wire, frozen=True, kw_only=True):
    """A call that someone denied or corrected, and that the new agent makes too."""

    session_id: str
    seq: int
    call: Call


class OpenWait(Wire, frozen=True, kw_only=True):
    """An approval or a wait that is open now, and what the new agent means for it. `seq` is where it began."""

    session_id: str
    seq: int
    wait_id: str
    tool: str
    reason: str


class Skip(Struct, rename="camel"):
    """Answers that were not compared. `session` is the id or the file of the first."""

    cause: str
    count: int
    session: str


class RehearsalReport(Struct, rename="camel"):
    """Each of the `answers` is counted once: in `same`, `changed`, `noise` or `skipped`.

    A session that cannot be read counts as one answer. `cost` is what the rehearsal spent, or None with no prices.
    `incomplete` says why too little was compared for the rehearsal to pass.
    `usage_before` and `usage_after` are the old and the new agent's, for one answer to each moment that was compared.
    """

    answers: int = 0
    same: int = 0
    skipped: int = 0
    cost: float | None = None
    incomplete: str | None = None
    changed: list[Change] = []
    broken: list[OpenWait] = []
    repeated: list[Repeat] = []
    noise: list[Change] = []
    affected: list[OpenWait] = []
    skips: list[Skip] = []
    usage_before: Usage = field(default_factory=Usage)
    usage_after: Usage = field(default_factory=Usage)

    @property
    def compared(self) -> int:
        return self.same + len(self.changed) + len(self.noise)

    @property
    def ok(self) -> bool:
        """Enough was compared, no decision changed, and nothing that waits would break."""
        return not (self.incomplete or self.changed or self.broken)
