"""`/healthz`, `/readyz` and `/metrics`. Anyone who reaches the port can read them, so they must name no session."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from nats.aio.client import Client as Connection
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_NOT_FOUND = PlainTextResponse("This process serves only /healthz, /readyz and /metrics.\n", 404)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Probes:
    """An ASGI application that hands every other path to `gateway`."""

    def __init__(self, nc: Connection, scrape: Callable[[], Awaitable[bytes]], gateway: ASGIApp | None) -> None:
        self._nc, self._scrape, self._gateway = nc, scrape, gateway or _NOT_FOUND
        self._paths = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._metrics}
        self._why_unready: str | None = "starting"
        self._is_public = gateway is not None

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._why_unready = None
        try:
            yield
        finally:
            self._why_unready = "draining"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        probe = self._paths.get(scope["path"])
        if self._is_public and probe == self._metrics and any(name in Headers(scope=scope) for name in _PROXY_HEADERS):
            probe = self._no_metrics  # They name agents and models, and the gateway's proxy lets anyone in.
        await (await probe() if probe else self._gateway)(scope, receive, send)

    async def _health(self) -> Response:
        # Failing this probe restarts the process. That helps only once the connection has stopped reconnecting.
        return _probe_response("the connection to NATS is closed" if self._nc.is_closed else None)

    async def _readiness(self) -> Response:
        return _probe_response(self._why_unready or (None if self._nc.is_connected else "not connected to NATS"))

    async def _metrics(self) -> Response:
        return Response(await self._scrape(), media_type=CONTENT_TYPE_LATEST)

    async def _no_metrics(self) -> Response:
        return PlainTextResponse("Metrics are not served through a proxy. Scrape this process directly.\n", 403)


def _probe_response(trouble: str | None) -> Response:
    return PlainTextResponse(f"{trouble or 'ok'}\n", 503 if trouble else 200, {"Cache-Control": "no-store"})
