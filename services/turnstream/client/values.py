"""What goes into a run, and what comes out of it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Generic

from typing_extensions import TypeVar

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.events import AnyLoggedEvent, FailureCode, SessionPoint
from turnstream.protocol.messages import Citation, File, ImageContent, Incomplete, Message, ThinkingLevel, Usage
from turnstream.protocol.replies import SessionState
from turnstream.protocol.wire import JsonObject

OutputT = TypeVar("OutputT", default=Any)
UNTYPED: Any = None
"""The default of `output_type`. With `| None` in the annotation, mypy would refuse a union such as `Yes | No`."""


@dataclass(frozen=True)
class Input:
    """A user's message with more than text. `actor` names who speaks."""

    text: str
    _: KW_ONLY
    images: Sequence[ImageContent] = ()
    actor: str | None = None
    metadata: JsonObject | None = None
    files: Sequence[File] = ()


@dataclass(frozen=True, kw_only=True)
class RunControls:
    """Settings for one run alone."""

    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    output_schema: JsonObject | None = None
    instructions: str | None = None


class CancellationToken:
    """Aborts the runs that it was given to. Any thread may cancel it."""

    def __init__(self) -> None:
        self._cancelled = False
        self._wakers: set[Callable[[], object]] = set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        self._cancelled = True
        for wake in self._wakers.copy():
            with suppress(RuntimeError):  # Its event loop has closed.
                wake()

    async def wait(self) -> None:
        woken = asyncio.Event()
        self._wakers.add(wake := partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set))
        try:
            if not self._cancelled:
                await woken.wait()
        finally:
            self._wakers.discard(wake)


@dataclass(frozen=True, kw_only=True)
class RunResult(Generic[OutputT]):
    """The final answer to a run's prompt, and the tokens it took. `point` is where the run settled.

    `output` is of the run's `output_type`. With only a schema it is plain JSON, and with neither it is None.
    `incomplete` is set only for an agent with `allow_incomplete`.
    """

    text: str
    usage: Usage
    run_id: str
    input_id: str
    point: SessionPoint
    output: OutputT = None  # type: ignore[assignment]
    citations: tuple[Citation, ...] = ()
    incomplete: Incomplete | None = None


class RunFailed(TurnstreamError):
    """The run ended without an answer. The session can take the next prompt.

    `incomplete` is set if the model did answer, but was cut off, refused or said nothing.
    """

    def __init__(
        self, message: str, code: FailureCode | None, run_id: str, incomplete: Incomplete | None = None
    ) -> None:
        super().__init__(message, code, run_id, incomplete)
        self.incomplete = incomplete
        self.message = message
        self.code = code
        self.run_id = run_id

    def __str__(self) -> str:
        return self.message


class RunCancelled(TurnstreamError):
    """The run was aborted, by its token or by any client. Without a `run_id`, it never began."""

    def __init__(self, run_id: str | None = None) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return "The run was cancelled."


@dataclass(frozen=True, kw_only=True)
class SessionView:
    """A session as it was at a point."""

    point: SessionPoint
    state: SessionState
    events: list[AnyLoggedEvent]
    messages: list[Message]
