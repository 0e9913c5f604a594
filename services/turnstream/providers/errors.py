"""The one error that a model call raises."""

import math
from typing import get_args

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.messages import ErrorKind
from turnstream.protocol.wire import clip, valid_text
from turnstream.secrecy import SECRETS

MAX_MESSAGE_CHARS = 2_000


class ModelError(TurnstreamError):
    """A model call failed. `kind` says what can be done about it, and `retry_after_ms` how soon.

    `status` is the HTTP status, if there was one. `unavailable` says that the model is failing or refuses the account,
    whatever it is asked, so that a fallback should answer. By default a transient or a final error means that.
    """

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        *,
        retry_after_ms: float | None = None,
        status: int | None = None,
        unavailable: bool | None = None,
    ) -> None:
        # A user's provider raises this too, and what it holds goes into the log, which must stay readable.
        if kind not in get_args(ErrorKind):
            raise ValueError(f"A ModelError's kind is one of {', '.join(get_args(ErrorKind))}, not {kind!r}")
        self.kind: ErrorKind = kind
        self.message = valid_text(clip(SECRETS.remove_from_error(message), MAX_MESSAGE_CHARS))
        self.retry_after_ms = None if retry_after_ms is None else math.ceil(retry_after_ms)
        self.status = status
        self.unavailable = kind in ("transient", "final") if unavailable is None else unavailable
        self._has_fallback = False  # Set when the answer broke off midway, and a healthy model has yet to be asked.
        super().__init__(kind, self.message)

    def __str__(self) -> str:
        return self.message


class NotAdmitted(ModelError):
    """A cap or a budget forbids the call, so it was not sent. If it forbids only this model, another may be asked."""

    def __init__(self, message: str, *, of_this_model: bool = False) -> None:
        super().__init__("final", message, unavailable=False)
        self.of_this_model = of_this_model
