"""An httpx transport on aiohttp, whose parser is in C. With httpx's own, reading is half of what a token costs."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http import HTTPStatus

import aiohttp
import httpx
from yarl import URL

from turnstream.providers.errors import ModelError

GATHER_S = 0.045
"""Tokens that trickle in are read together this often, and so share one message to the watchers."""
EAGER_READS = 3
"""The first reads are never put off, so that an answer's first words show at once."""
KEEPALIVE_S = 30

_TIMER_ERROR_S = 0.002  # A timer may fire this early, and must not then be set for the same tick again.
_BUFFER_BYTES = 128 * 1024
_READ_AHEAD_BYTES = 4 * 1024 * 1024
_MAX_HEADER_BYTES = 64 * 1024
_LASTING_PROXY_STATUSES = (401, 403, 405, 407)


class AiohttpTransport(httpx.AsyncBaseTransport):
    def __init__(self, tls: ssl.SSLContext, proxy: str | None) -> None:
        self._proxy = proxy and URL(proxy)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0, keepalive_timeout=KEEPALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),  # A cookie would pass from one session's calls to another's.
            auto_decompress=False,  # httpx does that.
            read_bufsize=_BUFFER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        with _as_httpx_errors():
            response = await self._session.request(
                request.method,
                URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=request.content,
                proxy=self._proxy or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(connect=request.extensions["timeout"]["connect"]),
            )
        if response.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            response.close()
            raise _refused_by_proxy(response.status)
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx.AsyncByteStream):
    """A task takes the bytes from aiohttp as they arrive, also while the reader pauses.

    When a connection breaks, aiohttp drops the bytes that it still holds, and they may be the end of a whole answer.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._unread = bytearray() if response.content.exception() else bytearray(response.content.read_nowait())
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()
        self._pause: asyncio.Future[None] | None = None
        self._receiver = asyncio.create_task(self._receive())

    async def _receive(self) -> Exception | None:
        """Gives the error that ended the body, if one did."""
        try:
            while data := await self._response.content.readany():
                self._unread += data
                self._arrived.set()
                if len(self._unread) > _READ_AHEAD_BYTES:
                    self._taken.clear()
                    await self._taken.wait()
        except Exception as error:
            return error
        finally:
            self._arrived.set()
            self._resume()
        return None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        loop, reads = asyncio.get_running_loop(), 0
        while self._unread or not self._receiver.done():
            if not self._unread:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            data, self._unread = bytes(self._unread), bytearray()
            self._taken.set()
            yield data
            reads += 1
            if reads >= EAGER_READS and len(data) < _BUFFER_BYTES // 16 and not self._receiver.done():
                self._pause = loop.create_future()
                loop.call_at(_next_tick(loop.time()), self._resume)
                await self._pause
        if error := self._receiver.result():
            with _as_httpx_errors():
                raise error

    def _resume(self) -> None:
        if self._pause and not self._pause.done():
            self._pause.set_result(None)

    async def aclose(self) -> None:
        self._receiver.cancel()
        self._response.release()  # This keeps the connection only if the body was read to its end.


def _next_tick(now: float) -> float:
    """All answers are read at the same moments, so that their deltas reach NATS, and each watcher, in one write."""
    return ((now + _TIMER_ERROR_S) // GATHER_S + 1) * GATHER_S


def _refused_by_proxy(status: int) -> ModelError:
    return ModelError(
        "final",
        f"The proxy refused the model call with status {status}. Check the user and password in HTTPS_PROXY, "
        "HTTP_PROXY or ALL_PROXY, or list the model's host in NO_PROXY.",
        status=status,
    )


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientResponseError as error:  # Its own text has the URL, which may hold credentials.
        if isinstance(error, aiohttp.ClientHttpProxyError) and error.status in _LASTING_PROXY_STATUSES:
            raise _refused_by_proxy(error.status) from None
        raise httpx.ProtocolError(f"{error.status} {error.message}") from None
    except aiohttp.ConnectionTimeoutError:
        raise httpx.ConnectTimeout("no connection could be made in time") from None
    except aiohttp.ClientConnectorCertificateError as error:  # Before aiohttp 3.14, it has no `os_error`.
        raise httpx.ConnectError(str(error.certificate_error)) from None
    except aiohttp.ClientConnectorError as error:
        raise httpx.ConnectError(str(error.os_error)) from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, RuntimeError) as error:
        raise httpx.ReadError(f"the connection broke off: {type(error).__name__}") from None
