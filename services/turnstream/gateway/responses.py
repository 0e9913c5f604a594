"""Replies and refusals, in the same JSON as on NATS."""

from collections.abc import Mapping

from starlette.responses import Response

from turnstream.gateway.tokens import Unauthenticated
from turnstream.protocol.errors import STATUS, CommandError
from turnstream.protocol.replies import ErrorDetail, ErrorReply
from turnstream.protocol.wire import clip, encode


def reply(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, {"Cache-Control": "no-store", **(headers or {})}, "application/json")


def refusal(error: CommandError, status: int | None = None, headers: Mapping[str, str] | None = None) -> Response:
    if isinstance(error, Unauthenticated):
        status, headers = 401, {"WWW-Authenticate": "Bearer"}
    elif error.code == "unavailable":
        headers = {"Retry-After": "1"}
    body = ErrorReply(error=ErrorDetail(code=error.code, message=clip(error.message, 2_000)))
    return reply(body, status or STATUS.get(error.code, 502), headers)  # A newer api service may have new codes.
