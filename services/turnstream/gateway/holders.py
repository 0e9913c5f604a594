"""Says for whom each request is served, so that all that it takes from any pool counts toward that caller's share."""

import asyncio
from contextlib import suppress

from cachetools import LRUCache
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from turnstream.client import Client
from turnstream.gateway.access.tokens import verified_claims
from turnstream.gateway.responses import token_of
from turnstream.pools import NOBODY, Holder, on_behalf_of
from turnstream.protocol.errors import CommandError

_REMEMBERED_SESSIONS = 50_000
_LOOKUP_S = 2


class Holders:
    """It refuses nothing: the routes check what a token allows."""

    def __init__(self, app: ASGIApp, client: Client, secret: str | None) -> None:
        self._app, self._client, self._secret = app, client, secret
        self._tenants: LRUCache[str, asyncio.Task[str | None]] = LRUCache(_REMEMBERED_SESSIONS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with on_behalf_of(await self._holder_of(token_of(Request(scope)))):
            await self._app(scope, receive, send)

    async def _holder_of(self, token: str | None) -> Holder:
        if self._secret and token:
            with suppress(CommandError):
                match verified_claims(self._secret, token):
                    case {"user": str(user), "aud": _} as claims:
                        return Holder.of(claims.get("tenant"), "user", user)
                    case {"sub": str(session_id)}:
                        return Holder.of(await self._tenant_of(session_id), "session", session_id)
        return NOBODY

    async def _tenant_of(self, session_id: str) -> str | None:
        """A session token does not name its tenant. A session keeps that for good, so it is asked for once."""
        if not (lookup := self._tenants.get(session_id)):
            lookup = self._tenants[session_id] = asyncio.create_task(self._look_up(session_id))
        return await asyncio.shield(lookup)

    async def _look_up(self, session_id: str) -> str | None:
        try:
            async with asyncio.timeout(_LOOKUP_S):
                return (await self._client.request("get_state", {}, session_id)).get("tenant")
        except (CommandError, TimeoutError):
            self._tenants.pop(session_id, None)
            return None
