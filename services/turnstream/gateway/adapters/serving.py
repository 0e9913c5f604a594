"""What the adapters' routes share: who is calling, and an answer as a stream of server-sent events."""

import os
import re
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractAsyncContextManager

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnstream.client import Client
from turnstream.gateway.access import user_tokens
from turnstream.gateway.access.links import Links
from turnstream.gateway.access.refusals import CustomersClient
from turnstream.gateway.adapters.caller import Caller
from turnstream.gateway.adapters.chat import cut_off
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.responses import token_of, trace_headers
from turnstream.gateway.streams.channels import Channels
from turnstream.gateway.streams.response import HEADERS, write
from turnstream.pools import Pool
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.subjects import NAME
from turnstream.store.tables.guards import Guards

_URL_VARIABLE = "TURNSTREAM_HTTP_URL"
_READS_AT_ONCE = 16


class Gateway:
    """What the adapters need of the gateway. All requests to one replica share it."""

    def __init__(
        self, client: Client, channels: Channels, open_requests: OpenRequests, secret: str | None, guards: Guards | None
    ) -> None:
        self._guards = guards
        self._client, self._channels, self._secret, self.requests = client, channels, secret, open_requests
        self._read_slots = Pool("reads", _READS_AT_ONCE)
        self._customers_client = CustomersClient(client)
        self.needs_token = secret is not None
        self._public_url = os.environ.get(_URL_VARIABLE, "").strip().rstrip("/")
        if self._public_url and not re.fullmatch(r"https?://[^\s?#@]+", self._public_url):
            raise ConfigError(f"{_URL_VARIABLE} is not valid. Give an address such as https://agents.example.com.")

    def admit(self, request: Request) -> Caller:
        agent = request.path_params["agent"]
        user = user_tokens.authenticate(self._secret, token_of(request), agent)
        if not NAME.fullmatch(agent):
            raise CommandError("unknown_agent", f"No agent is named {agent[:80]!r}. Check the address.")
        client = self._client if user.view.kind == "full" else self._customers_client
        links = Links(self._public_url or str(request.base_url).rstrip("/"), self._secret, user.expires_at_s)
        return Caller(
            client, self._channels, self._read_slots, self._guards, user, agent, links, trace_headers(request)
        )

    def while_wanted(self, request: Request, caller: Caller) -> AbstractAsyncContextManager[None]:
        return self.requests.while_wanted(request, caller.user.expires_at_s - time.time())


class AnswerStream(Response):
    """Sends `events`. If they are cut short, it ends with `on_error`: clients take a clean end for a whole answer."""

    media_type = "text/event-stream"

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        events: AsyncGenerator[bytes, None],
        on_error: Callable[[CommandError], bytes],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.init_headers({**HEADERS, **(headers or {})})
        self._gateway, self._caller, self._events, self._on_error = gateway, caller, events, on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b""
        try:
            async with self._gateway.while_wanted(Request(scope, receive), self._caller):
                await write(send, self._events)
        except CommandError as error:
            last = self._on_error(cut_off() if error.code == "unavailable" else error)
        await send({"type": "http.response.body", "body": last})
