"""What one front end has been sent of an exchange, and so what it must be sent next. It has no I/O.

A live answer, a replay, lost deltas and a retried model call are all the same case: the exchange is compared with what
was sent, and the difference comes out as changes. Each protocol only spells those.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from turnstream.gateway.adapters.exchange import Block, Call, Exchange, Step
from turnstream.gateway.adapters.from_user import UserInput


@dataclass
class Piece:
    """A block, as far as it has been sent. A call's `id` is its own, and `name` is its tool's."""

    id: str
    step_id: str
    kind: str
    name: str = ""
    text: str = ""
    closed: bool = False
    commentary: bool = False


class Began(NamedTuple):
    step: Step


class Opened(NamedTuple):
    piece: Piece


class Grew(NamedTuple):
    piece: Piece
    delta: str


class Closed(NamedTuple):
    """With `call`, the piece is that call, and its arguments are final. A call that closes without is never made."""

    piece: Piece
    call: Call | None = None


class Cited(NamedTuple):
    """The step has ended, and its text has sources."""

    step: Step


class Withdrawn(NamedTuple):
    """What was sent of this step is void, because the model was asked again and said something else."""

    step: Step
    pieces: list[Piece]


class Steered(NamedTuple):
    user_input: UserInput


class Restated(NamedTuple):
    """A call asks the user, with other arguments than were sent: a hook changed them, or the view had hidden them."""

    call: Call


class Progressed(NamedTuple):
    """A call began or ceased to wait, or has its result."""

    call: Call


Change = Began | Opened | Grew | Closed | Cited | Withdrawn | Steered | Restated | Progressed


class Cursor:
    def __init__(self, exchange: Exchange, known_call_ids: Collection[str] = ()) -> None:
        """A front end that has any of the exchange's calls has every step up to the last such call's."""
        self._exchange = exchange
        known = [at for at, step in enumerate(exchange.steps) if any(c.id in known_call_ids for c in step.calls)]
        self.steps_sent = known[-1] + 1 if known else 0
        self._pieces: dict[int, Piece] = {}
        self._began = False
        self._sent_arguments: dict[str, str] = {}
        self._open_calls: list[tuple[Call, object]] = [
            (call, None)
            for step in exchange.steps[: self.steps_sent]
            for call in step.calls
            if call.id in known_call_ids
        ]

    def skip_steps(self) -> None:
        """For a front end that has every step of a finished exchange."""
        self.steps_sent = len(self._exchange.steps)

    def advance(self) -> Iterator[Change]:
        yield from self._progress()
        for step in self._exchange.steps[self.steps_sent :]:
            if step.state == "broken" and not self._exchange.ending:
                return  # What was sent stays open, since the next attempt may begin with the same words.
            fits = self._fits(step)
            if fits is None:
                return
            if not fits:
                yield from self._close_pieces()
                if step.state != "broken":
                    yield Withdrawn(step, list(self._pieces.values()))
                    self._pieces = {}
            if step.steer:
                yield Steered(step.steer)
            if fits or step.state != "broken":
                yield from self._send(step)
            if step.state == "streaming":
                return
            if step.citations and step.state == "done":
                yield Cited(step)
            self._open_calls += [(call, None) for call in step.calls]
            self.steps_sent, self._pieces, self._began = self.steps_sent + 1, {}, False
            yield from self._progress()

    def _fits(self, step: Step) -> bool | None:
        """Whether the step goes on from what was sent of it. None if it is too early to tell."""
        for at, piece in self._pieces.items():
            if at >= len(step.blocks):
                return None if step.state == "streaming" else False
            block = step.blocks[at]
            if isinstance(block, Call) or piece.kind != block.kind:
                if not (isinstance(block, Call) and (block.id, block.name) == (piece.id, piece.name)):
                    return False
            elif not block.text.startswith(piece.text):
                return None if not block.done and piece.text.startswith(block.text) else False
            elif piece.closed and block.text != piece.text:
                return False
        return True

    def _send(self, step: Step) -> Iterator[Change]:
        for at, block in enumerate(step.blocks):
            if not (piece := self._pieces.get(at)):
                if not (block.id if isinstance(block, Call) else block.text):
                    continue
                if not self._began:
                    self._began = True
                    yield Began(step)
                piece = self._pieces[at] = _piece_for(step, at, block)
                yield Opened(piece)
            if piece.closed:
                continue
            if len(block.text) > len(piece.text) and block.text.startswith(piece.text):
                delta, piece.text = block.text[len(piece.text) :], block.text
                yield Grew(piece, delta)
            if block.done:
                piece.closed = True
                if isinstance(block, Call):
                    self._sent_arguments[block.id] = block.text
                yield Closed(piece, block if isinstance(block, Call) else None)

    def _close_pieces(self) -> Iterator[Change]:
        for piece in self._pieces.values():
            if not piece.closed:
                piece.closed = True
                yield Closed(piece)

    def _progress(self) -> Iterator[Change]:
        now = [
            (call, (call.wait, call.approval and call.approval.decision, call.result)) for call, _ in self._open_calls
        ]
        changed = [call for (call, state), (_, before) in zip(now, self._open_calls, strict=True) if state != before]
        self._open_calls = [(call, state) for call, state in now if not call.result]
        for call in changed:
            # The front end may have an earlier approval's arguments from another response.
            asks_again = call.asks == "approval" and call.approval and call.approval.again
            if call.asks and (self._sent_arguments.pop(call.id, call.text) != call.text or asks_again):
                yield Restated(call)
            yield Progressed(call)


def block_id(step: Step, at: int) -> str:
    return f"{step.id}-{at}"


def _piece_for(step: Step, at: int, block: Block) -> Piece:
    if isinstance(block, Call):
        return Piece(block.id, step.id, block.kind, block.name)
    return Piece(block_id(step, at), step.id, block.kind, commentary=block.commentary)
