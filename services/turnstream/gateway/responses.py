"""What every route reads from a request, and replies and refusals in the same JSON as on NATS."""

from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response

from turnstream.gateway.access.tokens import Unauthenticated
from turnstream.protocol.errors import STATUS, CommandError
from turnstream.protocol.replies import ErrorDetail, ErrorReply
from turnstream.protocol.tools import TRACEPARENT, TRACEPARENT_HEADER
from turnstream.protocol.wire import clip, encode


def token_of(request: Request) -> str | None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else request.query_params.get("token")


def trace_headers(request: Request) -> dict[str, str] | None:
    traceparent = request.headers.get(TRACEPARENT_HEADER, "")
    return {TRACEPARENT_HEADER: traceparent} if TRACEPARENT.fullmatch(traceparent) else None


def reply(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, {"Cache-Control": "no-store", **(headers or {})}, "application/json")


def status_of(error: CommandError) -> tuple[int, dict[str, str]]:
    """The status, and the headers that go with it."""
    if isinstance(error, Unauthenticated):
        return 401, {"WWW-Authenticate": "Bearer"}
    # A newer api service may have new codes.
    return STATUS.get(error.code, 502), {"Retry-After": "1"} if error.code == "unavailable" else {}


def refusal(error: CommandError, status: int | None = None, headers: Mapping[str, str] | None = None) -> Response:
    usual_status, usual_headers = status_of(error)
    body = ErrorReply(error=ErrorDetail(code=error.code, message=clip(error.message, 2_000)))
    return reply(body, status or usual_status, headers or usual_headers)
