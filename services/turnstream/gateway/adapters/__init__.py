"""The protocols of front ends and of other agents, as translations of the commands and the events.

`transcript` folds a log into the exchanges of `exchange`, and `cursor` says what a client still lacks of one. `chat`
sends the commands. Each protocol's package only reads its own requests, and spells its own events.
"""

import asyncio
import importlib
from functools import partial
from importlib.util import find_spec

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from turnstream.gateway.adapters.ai_sdk.routes import AiSdk
from turnstream.gateway.adapters.ratings import rate
from turnstream.gateway.adapters.serving import Gateway
from turnstream.protocol.ai_sdk import ROUTES
from turnstream.protocol.errors import CommandError

__all__ = ["Gateway", "adapter_routes"]

_BASE = "/v1/agents/{agent}"


def adapter_routes(gateway: Gateway) -> list[Route]:
    a2a = _OnFirstUse("a2a", gateway)
    return [
        *(Route(f"{_BASE}/{one}/{{chat:path}}/rate", partial(rate, gateway), methods=["POST"]) for one in ROUTES),
        *AiSdk(gateway, version=6).routes(f"{_BASE}/ai-sdk"),
        *AiSdk(gateway, version=7).routes(f"{_BASE}/ai-sdk-7"),
        *AiSdk(gateway, version=7.1).routes(f"{_BASE}/ai-sdk-7.1"),
        Route(f"{_BASE}/ag-ui", _OnFirstUse("ag_ui", gateway), methods=["POST"]),
        Route(f"{_BASE}/a2a", a2a),
        Route(f"{_BASE}/a2a/{{rest:path}}", a2a),
    ]


class _OnFirstUse:
    """An adapter whose library is slow to import, which a gateway that does not use it should not pay for."""

    def __init__(self, name: str, gateway: Gateway) -> None:
        self._name, self._gateway = name, gateway
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            if not find_spec(self._name):
                raise CommandError("not_found", f"For this route, install turnstream[{self._name}] on the gateway.")
            module = await asyncio.to_thread(importlib.import_module, f"{__name__}.{self._name}.routes")
            self._app = self._app or module.application(self._gateway)
        await self._app(scope, receive, send)
