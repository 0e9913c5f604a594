"""A file as an HTTP response."""

import math
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnstream.folders.chunks import checked
from turnstream.folders.folder import Folder
from turnstream.gateway.files import headers
from turnstream.gateway.open_requests import OpenRequests
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo


class Download(Response):
    """The whole file, or a `part`. One that has begun goes on when its token expires."""

    def __init__(self, open_requests: OpenRequests, folder: Folder, file: FileInfo, part: range | None) -> None:
        self._open_requests, self._folder, self._file = open_requests, folder, file
        self._part = part or range(file.size)
        self.status_code = 206 if part else 200
        place = {"Content-Range": f"bytes {part.start}-{part.stop - 1}/{file.size}"} if part else {}
        self.init_headers(headers.of_download(file) | place | {"Content-Length": str(len(self._part))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, last = False, b""

        async def write(data: bytes, *, more: bool) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        if scope["method"] == "HEAD":
            return await write(b"", more=False)
        try:
            with self._open_requests.room_for_file(len(self._part)):
                async with self._open_requests.while_wanted(Request(scope, receive), math.inf):
                    # The last piece waits until the hash is checked, so that a damaged file never arrives whole.
                    async for chunk in self._chunks():
                        if last:
                            await write(last, more=True)
                        last = chunk
                    await write(last, more=False)
        except CommandError:
            # Once the status is sent, the server closes the connection, and the caller sees that bytes are missing.
            if not started:
                raise

    def _chunks(self) -> AsyncIterator[bytes]:
        file, part = self._file, self._part
        chunks = self._folder.read(file, part.start, len(part))
        return checked(chunks, file.hash, file.path) if len(part) == file.size else chunks
