"""The last link of the chain: one HTTP call to a model's server, streamed into a draft."""

import asyncio
from typing import Any, Self

import httpx

from turnstream.protocol.tools import TRACEPARENT_HEADER
from turnstream.providers.credentials import all_headers, secrets_of
from turnstream.providers.dialects import anthropic_messages, openai_chat, openai_responses
from turnstream.providers.dialects.dialect import Dialect, StreamReader, stalled
from turnstream.providers.dialects.failures import MAX_ERROR_BODY_BYTES, Failure
from turnstream.providers.dialects.negotiation import Negotiator
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.http.endpoint import SERVICE_ENDPOINTS, Endpoint, Endpoints
from turnstream.providers.http.sse import FrameSplitter
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest
from turnstream.secrecy import SECRETS

DIALECTS: dict[str, Dialect] = {
    "anthropic-messages": anthropic_messages,
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
}
TRAILER_WAIT_S = 2  # After a whole answer, for its usage and the end of the body.


class HttpProvider:
    """Calls a `Model` at its server, in its dialect. This is the provider to wrap.

    It remembers the form of request that the server takes, and keeps connections open between calls. If you
    call it outside the services, use it in `async with` to close them at the end.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._endpoints = Endpoints()
        self._negotiator = Negotiator(model, DIALECTS[model.api].request_body, self._send)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._endpoints.close()

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        if problem := self.model.missing_key():
            raise ModelError("final", problem)
        try:
            await self._negotiator.call(request, draft)
        except Failure as failure:
            SECRETS.add(secrets_of(self.model), lasting=False)  # A user's own provider may be the only one to know it.
            raise failure.as_error(self._endpoint().name) from None

    def _endpoint(self) -> Endpoint:
        return SERVICE_ENDPOINTS.get(self._endpoints).at(self.model.base_url, DIALECTS[self.model.api].PATH)

    async def _send(self, request: ModelRequest, body: bytes, draft: Draft) -> None:
        await _attempt(self._endpoint(), self.model, request, body, draft)


async def _attempt(endpoint: Endpoint, model: Model, request: ModelRequest, body: bytes, draft: Draft) -> None:
    dialect = DIALECTS[model.api]
    reader = dialect.stream_reader(request, draft)
    headers = dialect.headers(model.key()) | all_headers(model)
    if request.traceparent:
        headers[TRACEPARENT_HEADER] = request.traceparent
    if request.on_body:
        request.on_body(body)
    try:
        async with (
            asyncio.timeout(model.stall_timeout_s) as deadline,
            endpoint.post(headers, body) as response,
        ):
            content_type = response.headers.get("content-type", "")
            if not response.is_success or "json" in content_type or "html" in content_type:
                raise await _refusal(response)
            draft._taken = True
            await _stream(response, reader, deadline, model.stall_timeout_s)
    except TimeoutError:
        draft._taken = True
        if not reader.whole:
            raise stalled(model.stall_timeout_s) from None
    except (httpx.RequestError, OSError) as error:
        if not reader.whole:
            kind = type(error).__name__
            lasting = "CERTIFICATE_VERIFY_FAILED" in str(error)
            raise Failure(
                f"{error} ({kind})" if str(error) else kind, kind="final" if lasting else "transient"
            ) from None
    if not reader.ended:
        reader.finish()
    await reader.writer.flush()


async def _refusal(response: httpx.Response) -> Failure:
    body = b""
    try:
        async with asyncio.timeout(TRAILER_WAIT_S):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) >= MAX_ERROR_BODY_BYTES:
                    break
    except (TimeoutError, httpx.RequestError):
        pass  # The status tells enough.
    if response.is_success and not (b'"error"' in body and "json" in response.headers["content-type"]):
        return Failure("the server answered with a document and not an event stream", kind="final")
    status = None if response.is_success else response.status_code
    return Failure.from_body(body[:MAX_ERROR_BODY_BYTES], status, response.headers)


async def _stream(
    response: httpx.Response, reader: StreamReader[Any], deadline: asyncio.Timeout, stall_timeout_s: float
) -> None:
    """Read the body to its end, so that the connection can be used again."""
    splitter, writer, clock = FrameSplitter(), reader.writer, asyncio.get_running_loop().time

    async def take(data: bytes) -> None:
        before = (writer.progress, reader.whole)
        try:
            for event, frame in splitter.feed(data):
                if not reader.ended:
                    reader.feed(event, frame)
                    if reader.ended:
                        reader.finish()
        finally:
            await writer.flush()
        if (writer.progress, reader.whole) != before:
            deadline.reschedule(clock() + (TRAILER_WAIT_S if reader.whole else stall_timeout_s))

    async for data in response.aiter_bytes():
        await take(data)
    if not reader.ended:
        await take(b"\n\n")  # The end of the body also ends a last frame that lacks its blank line.
