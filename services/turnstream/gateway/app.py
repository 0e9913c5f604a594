"""The ASGI application: the guard, the /v1 routes and the inspector's files."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from nats.aio.client import Client as Nats
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from turnstream.client import Client
from turnstream.gateway.access.minting import minting
from turnstream.gateway.access.tokens import SECRET_REMEDY, read_secret
from turnstream.gateway.adapters import Gateway, adapter_routes
from turnstream.gateway.adapters.reading import EARLIER_HEADER
from turnstream.gateway.files.routes import FileRoutes
from turnstream.gateway.holders import Holders
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.origins import OriginCheck, allowed_hosts, allowed_origins, is_loopback
from turnstream.gateway.own_memory import OwnMemory
from turnstream.gateway.responses import refusal
from turnstream.gateway.routes import Routes
from turnstream.gateway.streams.channels import Channels
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.subjects import Subjects
from turnstream.store.tables.guards import Guards

_INSPECTOR = Path(__file__).with_name("inspector")

# Some versions of the AI SDK set User-Agent, and Firefox and Safari then ask whether they may.
_CORS_HEADERS = (
    *("Authorization", "Cache-Control", "Last-Event-ID", "traceparent", "tracestate"),
    *("A2A-Version", "A2A-Extensions", "User-Agent"),
    *("If-Match", "If-None-Match", "If-Range", "Range"),
)

# Long enough for a leader election, and short enough to answer before a proxy gives up.
_RETRY_FOR_S = 10


@asynccontextmanager
async def gateway(
    nc: Nats, namespace: str, host: str, port: int, guards: Guards | None = None
) -> AsyncIterator[ASGIApp]:
    """The application to serve on this address. Leaving the block ends its event streams and waits.

    Its server must keep no access log, since an address may hold a token.
    """
    secret, hosts, origins = read_secret(), allowed_hosts(host), allowed_origins()
    if secret is None and not is_loopback(host):
        raise ConfigError(f"Other machines can reach port {port} of {host}, so HTTP needs a token. {SECRET_REMEDY}")
    client = Client(nc, namespace, retry_for_s=_RETRY_FOR_S)
    channels, open_requests = Channels(client), OpenRequests()
    routes = Routes(client, channels, open_requests, secret).table()
    routes.append(OwnMemory(client, open_requests, secret).route())
    routes += FileRoutes(client, open_requests, secret).table()
    routes += adapter_routes(Gateway(client, channels, open_requests, secret, guards))
    files = StaticFiles(directory=_INSPECTOR)

    async def index(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    app = Starlette(
        routes=[*routes, Route("/", index), Mount("/inspector", files)],
        middleware=[
            Middleware(OriginCheck, hosts, origins, has_token=secret is not None),
            Middleware(
                CORSMiddleware,
                allow_origins=list(origins),
                allow_methods=["GET", "POST", "PUT", "DELETE"],
                allow_headers=_CORS_HEADERS,
                expose_headers=[EARLIER_HEADER, "ETag", "Content-Disposition", "Content-Range"],
            ),
            Middleware(Holders, client, secret),
        ],
        exception_handlers={CommandError: _refused, HTTPException: _unrouted},
    )
    app.router.redirect_slashes = False
    try:
        async with minting(nc, Subjects(namespace), secret):
            yield app
    finally:
        await open_requests.stop()


async def _refused(_: Request, error: Exception) -> Response:
    assert isinstance(error, CommandError)
    return refusal(error)


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "GET")
        message = f"This path does not take {request.method}. Use one of: {allowed}."
        return refusal(CommandError("invalid_request", message), 405, {"Allow": allowed})
    return refusal(CommandError("not_found", "There is nothing at this path. The API is under /v1/sessions."))
