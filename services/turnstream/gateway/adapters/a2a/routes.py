"""The routes of the A2A SDK, behind the gateway's own tokens and limits, and the agent's card."""

import asyncio
from importlib.metadata import version

from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes import DefaultServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from a2a.types import a2a_pb2 as a2a
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.error_handlers import build_rest_error_payload
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnstream.gateway.adapters.a2a.handler import Handler, Visit, a2a_error
from turnstream.gateway.adapters.a2a.requests import INPUT_MODES
from turnstream.gateway.adapters.serving import Gateway
from turnstream.gateway.responses import reply, status_of
from turnstream.gateway.streams.response import HEADERS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, encode

_BASE = "/v1/agents/{agent}/a2a"
# A2A has no errors of its own for these, and leaves them to HTTP. Each status has its name in google.rpc.
_HTTP_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_HTTP_ERRORS = ("forbidden", "unknown_agent", "unavailable")


def application(gateway: Gateway) -> ASGIApp:
    return _Application(gateway)


class _Contexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["visit"] = request.scope["visit"]
        return context


class _Application:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        handler, contexts = Handler(), _Contexts()
        rest = [one for one in create_rest_routes(handler, contexts, path_prefix=_BASE) if isinstance(one, Route)]
        rpc = [route for path in (_BASE, f"{_BASE}/") for route in create_jsonrpc_routes(handler, path, contexts)]
        self._router = Router(
            [Route(_BASE + AGENT_CARD_WELL_KNOWN_PATH, self._card), *rpc, *rest], redirect_slashes=False
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, relay = Request(scope, receive), _Relay(send)
        posted: JsonObject | None = None
        try:
            visit = relay.visit = Visit(self._gateway.admit(request))
            async with (
                self._gateway.requests.body(request) as posted,
                self._gateway.while_wanted(request, visit.caller),
                visit.cleanup,
            ):
                await self._router({**scope, "visit": visit}, _once(encode(posted)), relay.send)
            error = relay.withheld
        except CommandError as raised:
            error = raised
        except HTTPException as unrouted:
            error = CommandError("unknown_command", f"A2A has no such operation: {unrouted.detail}. See the card.")
        if not error or relay.ended:
            return
        status, headers = status_of(error)
        body = _error_body(error, status, posted, is_rpc=not request.path_params.get("rest"))
        if relay.started:
            await send({"type": "http.response.body", "body": b"event: error\ndata: %b\n\n" % encode(body)})
        else:
            await reply(body, 200 if "jsonrpc" in body and status == 400 else status, headers)(scope, receive, send)

    async def _card(self, request: Request) -> Response:
        caller = request.scope["visit"].caller
        hosted = (await caller.client.request("agents"))["agents"]
        if not (agent := next((one for one in hosted if one["name"] == caller.agent), None)):
            raise CommandError("unknown_agent", f"No agent named {caller.agent!r} is hosted. Check the address.")
        url = caller.links.base_url + _BASE.format(agent=caller.agent)
        any_file = ["*/*"] if agent.get("workspace") else []
        description = agent.get("description") or f"The agent {caller.agent}."
        card = a2a.AgentCard(
            name=caller.agent,
            description=description,
            version=agent.get("version") or version("turnstream"),
            supported_interfaces=[
                a2a.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
                for binding in ("JSONRPC", "HTTP+JSON")
            ],
            capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False),
            default_input_modes=[*INPUT_MODES, *any_file],
            default_output_modes=["text/plain", "application/json", *any_file],
            skills=[a2a.AgentSkill(id=caller.agent, name=caller.agent, description=description, tags=["chat"])],
        )
        if self._gateway.needs_token:
            card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
            card.security_requirements.add().schemes["bearer"].SetInParent()
        return reply(agent_card_to_dict(card))


class _Relay:
    """Passes on the SDK's response, unless it is a refusal that HTTP has a status for, which the SDK cannot send."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.visit: Visit | None = None
        self.withheld: CommandError | None = None
        self.started = self.ended = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self.visit and self.visit.refusal and self.visit.refusal.code in _HTTP_ERRORS:
                self.withheld = self.visit.refusal
            MutableHeaders(scope=message).update(HEADERS)
        if not self.withheld:
            self.started = True
            self.ended = message["type"] == "http.response.body" and not message.get("more_body")
            await self._send(message)


def _once(body: bytes) -> Receive:
    """The SDK gets the body that was checked, and then nothing, since the gateway watches for the caller leaving."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get


def _error_body(error: CommandError, status: int, posted: JsonObject | None, is_rpc: bool) -> JsonObject:
    if is_rpc:
        request_id = posted.get("id") if posted else None
        unparsed = posted is None and error.code == "invalid_request"
        cause = JSONParseError(message=error.message) if unparsed else a2a_error(error)
        return build_error_response(request_id if isinstance(request_id, str | int) else None, cause)
    body = build_rest_error_payload(a2a_error(error))
    if status in _HTTP_STATUSES:
        body["error"] |= {"code": status, "status": _HTTP_STATUSES[status]}
    return body
