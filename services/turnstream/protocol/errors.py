"""The error tree. A refused command carries a `code` that is the same in every language."""

from typing import Literal

ErrorCode = Literal[
    "invalid_request",
    "not_found",
    "busy",
    "closed",
    "conflict",
    "not_a_boundary",
    "unknown_agent",
    "unknown_command",
    "forbidden",
    "too_large",
    "unavailable",
    "failed",
]

STATUS: dict[str, int] = {
    "invalid_request": 400,
    "forbidden": 403,
    "not_found": 404,
    "unknown_agent": 404,
    "unknown_command": 404,
    "busy": 409,
    "closed": 409,
    "conflict": 409,
    "not_a_boundary": 409,
    "too_large": 413,
    "failed": 502,
    "unavailable": 503,
}
"""Each code's number, in NATS micro's error header and in HTTP."""


class TurnstreamError(Exception):
    """The base of every error that turnstream raises on purpose."""


class ConfigError(TurnstreamError):
    """An agent, tool, model or configuration file cannot be used as written."""


class CommandError(TurnstreamError):
    """A command was refused, or could not be carried out."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
