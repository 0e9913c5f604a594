"""List, get, put and delete."""

import time
from collections.abc import Awaitable, Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnstream.client import Client
from turnstream.client.files import RemoteFolder
from turnstream.folders.folder import Folder, mime_type_for
from turnstream.gateway.access import files as access
from turnstream.gateway.access import links
from turnstream.gateway.access.refusals import CustomersClient
from turnstream.gateway.access.tokens import Grant
from turnstream.gateway.files import headers
from turnstream.gateway.files.download import Download
from turnstream.gateway.open_requests import OpenRequests
from turnstream.gateway.responses import refusal, reply, token_of
from turnstream.gateway.routes import from_query
from turnstream.protocol.commands import ListFiles
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import ABSENT, check_size, clean_path
from turnstream.protocol.http import DeleteFileAt, GetFile, PutFile
from turnstream.protocol.replies import Written
from turnstream.protocol.wire import JsonObject

_Change = Callable[[str | None], Awaitable[Response]]
"""Makes a change, with this `ifHash`."""


class FileRoutes:
    def __init__(self, client: Client, open_requests: OpenRequests, secret: str | None) -> None:
        self._client, self._open_requests, self._secret = client, open_requests, secret
        self._customers_client = CustomersClient(client)

    def table(self) -> list[Route]:
        return [
            Route("/v1/sessions/{id}/files", self._list),
            Route("/v1/sessions/{id}/files/{path:text}", self._file, methods=["GET", "PUT", "DELETE"]),
        ]

    async def _list(self, request: Request) -> Response:
        grant = await self._authorize(request, "list_files")
        body = msgspec.to_builtins(from_query(request, ListFiles))

        async def send(fields: JsonObject) -> JsonObject:
            return await self._client_for(grant).request("list_files", fields, request.path_params["id"])

        async with self._open_requests.while_wanted(request, grant.expires_at_s - time.time()):
            return reply(await access.list_files(grant, body, send))

    async def _file(self, request: Request) -> Response:
        method = {"PUT": self._put, "DELETE": self._delete}.get(request.method, self._get)
        return await method(request, clean_path(request.path_params["path"]))

    async def _get(self, request: Request, path: str) -> Response:
        session_id, token = request.path_params["id"], token_of(request)
        if self._secret and token and links.is_link_token(token):
            links.check(self._secret, token, session_id, path, from_query(request, GetFile).seq)
            grant = Grant(session_id)
        else:
            grant = await self._authorize(request, "read_file", path)
        folder = RemoteFolder(self._client_for(grant)._requester, session_id, from_query(request, GetFile).seq)
        with self._open_requests.room_for_file(0):
            file = await folder.get(path)
        if headers.fails_if_match(request.headers, file):
            return _precondition_failed(path)
        if headers.fails_if_none_match(request.headers, file):
            return Response(status_code=304, headers=headers.of_version(file))
        if (part := headers.wanted_range(request.headers, file)) is not None and not part:
            error = CommandError("invalid_request", f"The file has {file.size:,} bytes. Ask for a range within them.")
            return refusal(error, 416, {"Content-Range": f"bytes */{file.size}"})
        return Download(self._open_requests, folder, file, part)

    async def _put(self, request: Request, path: str) -> Response:
        grant = await self._authorize(request, "write_file", path)
        folder = self._folder(request, grant, from_query(request, PutFile).actor)
        mime_type = mime_type_for(path, headers.type_of_upload(request.headers))
        check_size(int(request.headers.get("content-length", 0)))

        async def write(if_hash: str | None) -> Response:
            async with self._open_requests.file_body(request, grant.expires_at_s - time.time()) as chunks:
                file = await folder.write(path, chunks, mime_type, if_hash)
            return reply(Written(seq=file.seq, hash=file.hash, size=file.size), headers={"ETag": headers.etag(file)})

        return await self._conditionally(request, folder, path, write)

    async def _delete(self, request: Request, path: str) -> Response:
        grant = await self._authorize(request, "delete_file", path)
        folder = self._folder(request, grant, from_query(request, DeleteFileAt).actor)

        async def delete(if_hash: str | None) -> Response:
            with self._open_requests.room_for_file(0):
                await folder.delete(path, if_hash)
            return reply({})

        return await self._conditionally(request, folder, path, delete)

    async def _conditionally(self, request: Request, folder: Folder, path: str, change: _Change) -> Response:
        """The condition is checked before the body is read, and holds until the commit by `ifHash`."""
        if "if-match" not in request.headers and "if-none-match" not in request.headers:
            return await change(None)
        with self._open_requests.room_for_file(0):
            file = await folder.find(path)
        if headers.fails_if_match(request.headers, file) or headers.fails_if_none_match(request.headers, file):
            return _precondition_failed(path)
        try:
            return await change(file.hash if file else ABSENT)
        except CommandError as error:
            return refusal(error, 412 if error.code == "conflict" else None)

    async def _authorize(self, request: Request, command: str, path: str | None = None) -> Grant:
        session_id = request.path_params["id"]
        with self._open_requests.room_for_file(0):
            grant = await access.authenticate(self._customers_client, self._secret, token_of(request), session_id)
        grant.check_command(command, session_id)
        if path:
            access.check_path(grant, command, path)
        return grant

    def _folder(self, request: Request, grant: Grant, actor: str | None) -> Folder:
        """A token's changes have its own actor, whatever the caller wrote."""
        actor = grant.actor if grant.session_id else actor
        return RemoteFolder(self._client_for(grant)._requester, request.path_params["id"], actor=actor)

    def _client_for(self, grant: Grant) -> Client:
        return self._client if grant.view.kind == "full" else self._customers_client


def _precondition_failed(path: str) -> Response:
    message = f"The file {path} is not as If-Match or If-None-Match asks. Get it again, and use its ETag."
    return refusal(CommandError("conflict", message), 412)
