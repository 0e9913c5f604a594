"""Each /v1 route: check the caller, then send the NATS command."""

import time
from contextlib import suppress
from typing import TypeVar

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnstream.client import Client
from turnstream.gateway import markdown
from turnstream.gateway.access import introspection, tokens, user_tokens
from turnstream.gateway.access.door import Door
from turnstream.gateway.access.ownership import Ownership
from turnstream.gateway.access.refusals import CustomersClient
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.responses import reply, token_of, trace_headers
from turnstream.gateway.streams.channels import Channels, server_sent
from turnstream.gateway.streams.response import HEADERS, EventStream
from turnstream.protocol.commands import Command, GetTenant, ListAgents, ListSessions
from turnstream.protocol.errors import CommandError
from turnstream.protocol.http import DescribeToken, MintToken, Watch
from turnstream.protocol.wire import JsonObject, clip, parse_object

Body = TypeVar("Body", bound=Command)


class _AnyText(PathConvertor):
    """A tenant's name may hold slashes and line ends."""

    regex = r"[\s\S]+"


register_url_convertor("text", _AnyText())


class Routes:
    def __init__(self, client: Client, channels: Channels, open_requests: OpenRequests, secret: str | None) -> None:
        self._client, self._open_requests, self._secret = client, open_requests, secret
        self._channels, self._customers_client = channels, CustomersClient(client)
        self._markdown = markdown.Parser()

    def table(self) -> list[Route]:
        return [
            Route("/inspector/markdown", self._parse_markdown, methods=["POST"]),
            Route("/v1/token", self._describe_token),
            Route("/v1/agents", self._agents),
            Route("/v1/tokens", self._mint_for_user, methods=["POST"]),
            Route("/v1/tenants/{tenant:text}", self._tenant, methods=["GET", "POST"]),
            Route("/v1/memories", self._open_memory, methods=["POST"]),
            Route("/v1/sessions", self._sessions, methods=["GET", "POST"]),
            Route("/v1/sessions/{id}/events", self._events),
            Route("/v1/sessions/{id}/tokens", self._mint, methods=["POST"]),
            Route("/v1/sessions/{id}/{command}", self._command, methods=["POST"]),
        ]

    async def _parse_markdown(self, request: Request) -> Response:
        tokens.authenticate(self._secret, token_of(request))
        async with self._open_requests.body(request) as body:
            return reply({"trees": await self._markdown.parse(_convert(body, markdown.Texts, strict=True).texts)})

    async def _describe_token(self, request: Request) -> Response:
        grant = tokens.authenticate(self._secret, token_of(request))
        from_query(request, DescribeToken)
        return reply(introspection.describe(grant))

    async def _agents(self, request: Request) -> Response:
        return await self._get(request, "agents", ListAgents)

    async def _sessions(self, request: Request) -> Response:
        if request.method == "POST":
            return await self._post(request, "create", None)
        return await self._get(request, "list", ListSessions)

    async def _open_memory(self, request: Request) -> Response:
        return await self._post(request, "open_memory", None)

    async def _tenant(self, request: Request) -> Response:
        named = {"tenant": request.path_params["tenant"]}
        if request.method == "POST":
            return await self._post(request, "set_tenant", None, **named)
        return await self._get(request, "get_tenant", GetTenant, **named)

    async def _command(self, request: Request) -> Response:
        return await self._post(request, request.path_params["command"], request.path_params["id"])

    async def _mint(self, request: Request) -> Response:
        session_id = request.path_params["id"]
        grant = self._authorize(request, "tokens", session_id)
        if self._secret is None:
            raise CommandError("invalid_request", f"There is no main token to sign with. {tokens.SECRET_REMEDY}")
        async with self._open_requests.body(request) as body:
            wanted = _convert(body, MintToken, strict=True)
        await self._send(request, grant, "get_state", {}, session_id)
        return reply(tokens.mint(self._secret, session_id, wanted))

    async def _mint_for_user(self, request: Request) -> Response:
        self._authorize(request, "tokens", None)
        async with self._open_requests.body(request) as body:
            return reply(user_tokens.mint(self._secret, body))

    async def _events(self, request: Request) -> Response:
        session_id = request.path_params["id"]
        grant = self._authorize(request, tokens.WATCH, session_id)
        query = _query(request)
        # EventSource reconnects to the address that it began with, so the header is the newer of the two.
        if last_event_id := request.headers.get("last-event-id"):
            query["after"] = last_event_id
        after = _convert(query, Watch, strict=False).after
        try:
            head = (await self._send(request, grant, "get_state", {}, session_id))["seq"]
        except CommandError as error:
            if error.code != "not_found":
                raise
            # A watcher that was away when its session was deleted is still owed the session_deleted.
            page = await self._send(request, grant, "get_events", {"after": after}, session_id)
            if not page["events"]:
                raise
            return Response(server_sent(page["events"][0]), headers=HEADERS, media_type=EventStream.media_type)
        if after > head:
            raise CommandError("invalid_request", f"{after} is past the session's head, {head}. Use a seq up to it.")
        if request.method == "HEAD":
            return Response(headers=HEADERS, media_type=EventStream.media_type)
        door = Door(self._client_for(grant), session_id, grant.view)
        return EventStream(self._channels, self._open_requests, door, after=after, head=head, grant=grant)

    async def _get(self, request: Request, command: str, kind: type[Command], **in_path: str) -> Response:
        grant = self._authorize(request, command, None)
        body = msgspec.to_builtins(_convert(_query(request) | in_path, kind, strict=False))
        return reply(await self._send(request, grant, command, body, None))

    async def _post(self, request: Request, command: str, session_id: str | None, **in_path: str) -> Response:
        grant = self._authorize(request, command, session_id)
        async with self._open_requests.body(request) as body:
            grant.check_fields(command, body)
            return reply(await self._send(request, grant, command, grant.as_own(command, body | in_path), session_id))

    def _authorize(self, request: Request, command: str, session_id: str | None) -> tokens.Grant:
        grant = tokens.authenticate(self._secret, token_of(request))
        grant.check_command(command, session_id)
        return grant

    async def _send(
        self, request: Request, grant: tokens.Grant, command: str, body: JsonObject, session_id: str | None
    ) -> JsonObject:
        client = self._client_for(grant)

        async def send(fields: JsonObject) -> JsonObject:
            return await client.request(command, fields, session_id, headers=trace_headers(request))

        async with self._open_requests.while_wanted(request, grant.expires_at_s - time.time()):
            if grant.session_id is None:
                return await send(body)
            answer = await Ownership(client, grant.session_id, grant).send(command, body, send)
            grant.check_reply(command, answer)
            return await Door(client, grant.session_id, grant.view).reply(command, answer)

    def _client_for(self, grant: tokens.Grant) -> Client:
        return self._client if grant.view.kind == "full" else self._customers_client


def from_query(request: Request, kind: type[Body]) -> Body:
    return _convert(_query(request), kind, strict=False)


def _query(request: Request) -> JsonObject:
    return {name: _parameter(name, text) for name, text in request.query_params.items() if name != "token"}


def _parameter(name: str, text: str) -> object:
    """A query string has only text, so a parameter that may be more than one type is read as JSON where it is JSON."""
    if name == "metadata":
        return parse_object(text)
    if name in ("waiting", "updatedAfter"):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text.lower(), type=bool | int)
    return text


def _convert(fields: JsonObject, kind: type[Body], *, strict: bool) -> Body:
    try:
        return msgspec.convert(fields, kind, strict=strict)
    except msgspec.ValidationError as error:
        known = ", ".join(kind.__struct_encode_fields__) or "no fields"
        raise CommandError("invalid_request", f"{clip(str(error), 300)}. This route takes {known}.") from None
