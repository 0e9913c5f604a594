"""The one error that a model call raises."""

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.messages import ErrorKind
from turnstream.protocol.wire import clip, valid_text

MAX_MESSAGE_CHARS = 2_000


class ModelError(TurnstreamError):
    """A model call failed. `kind` says what can be done about it, and `retry_after_ms` how soon."""

    def __init__(self, kind: ErrorKind, message: str, *, retry_after_ms: int | None = None) -> None:
        self.kind: ErrorKind = kind
        self.message = valid_text(clip(message, MAX_MESSAGE_CHARS))
        self.retry_after_ms = retry_after_ms
        super().__init__(kind, self.message)

    def __str__(self) -> str:
        return self.message
