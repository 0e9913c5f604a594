"""A first reading of a log, with no fold: which answers it has, and what people later made of them."""

from dataclasses import dataclass, field

from turnstream.protocol.wire import JsonObject
from turnstream.rehearsal.logs import Source, reading, records_in
from turnstream.rehearsal.report import Verdict
from turnstream.store.format.commits import is_event


@dataclass(slots=True)
class PastAnswer:
    """`identity` is the same in the session that gave the answer, and in each fork and import of it."""

    identity: tuple[str, int, int]
    agent: str
    approvals: dict[str, JsonObject] = field(default_factory=dict)  # By call: the `approval_resolved` that counts.
    failed_calls: set[str] = field(default_factory=set)
    output: JsonObject | None = None  # The note `_output`, or the event `output_refused`.
    rating: Verdict | None = None


@dataclass(slots=True)
class Survey:
    source: Source
    session_id: str = ""
    answers: dict[int, PastAnswer] = field(default_factory=dict)  # By the seq of its `message_end`.


async def survey(source: Source) -> Survey:
    """Raises Skipped."""
    reader = _Surveyor(Survey(source))
    with reading():
        async for record in records_in(source):
            reader.take(record)
    return reader.survey


def drop_copies(surveys: list[Survey]) -> None:
    """Leave each answer in one survey alone: if possible that of the session which gave it, as that has its ratings."""
    seen: set[tuple[str, int, int]] = set()
    for own in (True, False):
        for one in surveys:
            for seq, answer in list(one.answers.items()):
                if (answer.identity[0] == one.session_id) == own:
                    if answer.identity in seen:
                        del one.answers[seq]
                    seen.add(answer.identity)


class _Surveyor:
    def __init__(self, found: Survey) -> None:
        self.survey = found
        self._unfinished: list[PastAnswer] = []  # Since an input last finished.
        self._by_input: dict[str, list[PastAnswer]] = {}
        self._asked_calls: dict[str, str] = {}  # By approval.
        self._scores: dict[str, dict[str | None, float]] = {}  # By input, each actor's latest.

    def take(self, record: JsonObject) -> None:
        if is_event(record):
            self.survey.session_id = record["sessionId"]
        match record:
            case {"type": "message_end", "message": {"role": "assistant", "stopReason": reason, "agent": agent}}:
                if reason not in ("error", "aborted"):
                    answer = PastAnswer((record["sessionId"], record["seq"], record["time"]), agent)
                    self.survey.answers[record["seq"]] = answer
                    self._unfinished.append(answer)
            case {"type": "message_end", "message": {"role": "user", "inputId": input_id}}:
                self._by_input[input_id] = self._unfinished
            case {"type": "input_finished", "inputIds": input_ids}:
                # An input that is refused while it is queued finishes too, but it has no answers.
                if answered := [input_id for input_id in input_ids if input_id in self._by_input]:
                    self._by_input |= dict.fromkeys(answered, self._unfinished)
                    self._unfinished = []
            case {"type": "answer_rated", "inputId": input_id, "score": score}:
                scores = self._scores.setdefault(input_id, {})
                scores[record.get("actor")] = score
                total = sum(scores.values())
                for answer in self._by_input.get(input_id, ()):
                    answer.rating = "liked" if total > 0 else "disliked" if total < 0 else None
            case _ if self._unfinished and "childId" not in record:  # A sub-agent's approvals are in its own log too.
                self._follow_calls(record, self._unfinished[-1])

    def _follow_calls(self, record: JsonObject, answer: PastAnswer) -> None:
        match record:
            case {"type": "approval_requested"}:
                self._asked_calls[record["approvalId"]] = record["toolCallId"]
            case {"type": "approval_resolved", "decision": "approved" | "denied"}:
                call_id = self._asked_calls.pop(record["approvalId"])
                # A call may be asked about again. A plain yes to what was corrected does not undo the correction.
                if record["decision"] == "denied" or "args" in record or call_id not in answer.approvals:
                    answer.approvals[call_id] = record
            case {"type": "tool_execution_end", "isError": True}:
                answer.failed_calls.add(record["toolCallId"])
            case {"type": "_output" | "output_refused"}:
                answer.output = record
