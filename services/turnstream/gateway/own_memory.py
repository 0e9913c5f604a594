"""`/v1/memory/{command}`: a user token lists, reads and erases the memory that has its user's name in its tenant."""

import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnstream.client import Client
from turnstream.gateway.access import user_tokens
from turnstream.gateway.access.refusals import CustomersClient
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.responses import reply, token_of, trace_headers
from turnstream.protocol import replies
from turnstream.protocol.commands import SESSION_COMMANDS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import no_such_file
from turnstream.protocol.http import OWN_MEMORY_COMMANDS
from turnstream.protocol.wire import JsonObject, clip


class OwnMemory:
    """The caller never names a memory or a session, so there is no other that it could reach."""

    def __init__(self, client: Client, open_requests: OpenRequests, secret: str | None) -> None:
        self._client, self._open_requests, self._secret = CustomersClient(client), open_requests, secret

    def route(self) -> Route:
        return Route("/v1/memory/{command}", self._command, methods=["POST"])

    async def _command(self, request: Request) -> Response:
        user, command = user_tokens.authenticate(self._secret, token_of(request), None), request.path_params["command"]
        if user.name is None:
            raise CommandError("invalid_request", "This route takes a user token. The main token uses /v1/memories.")
        if command not in OWN_MEMORY_COMMANDS:
            raise CommandError("forbidden", f"A user token may send only these: {', '.join(OWN_MEMORY_COMMANDS)}.")
        async with self._open_requests.body(request) as body:
            _check(command, body)
            async with self._open_requests.while_wanted(request, user.expires_at_s - time.time()):
                if not (memory_id := await self._find(user)):
                    return reply(_as_if_empty(command, body))
                own = body | {"actor": user.name} if command == "delete_file" else body
                return reply(await self._client.request(command, own, memory_id, headers=trace_headers(request)))

    async def _find(self, user: user_tokens.User) -> str | None:
        # Where memories are named after something else, such as a project, a user could have a project's name.
        agents = [agent for agent in await self._client.agents() if agent.name in user.agents]
        if not any(agent.memory in ("user", True) for agent in agents):
            raise CommandError("forbidden", "None of the token's agents keeps a memory for each user.")
        query = {"memories": True, "key": user.name, "tenant": user.tenant}
        return next((found["sessionId"] for found in (await self._client.request("list", query))["sessions"]), None)


def _check(command: str, body: JsonObject) -> None:
    """A field that this gateway does not know is refused, since a newer api service might act on it."""
    kind = SESSION_COMMANDS[command]
    try:
        msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        known = ", ".join(kind.__struct_encode_fields__)
        raise CommandError("invalid_request", f"{clip(str(error), 300)}. `{command}` takes {known}.") from None


def _as_if_empty(command: str, body: JsonObject) -> replies.FilePage | replies.Done:
    if "path" in body:
        raise no_such_file(clip(body["path"], 200))
    return replies.FilePage(files=[], seq=0) if command == "list_files" else replies.Done(seq=0)
