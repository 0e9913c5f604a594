"""The last link of the chain: one HTTP call to a model's server, streamed into a draft."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from itertools import count
from typing import Any, Self

import httpx
from msgspec.structs import replace

from turnstream.protocol.tools import TRACEPARENT_HEADER
from turnstream.providers import anthropic_messages, openai_chat, openai_responses
from turnstream.providers.dialect import Dialect, StreamReader
from turnstream.providers.draft import Draft
from turnstream.providers.endpoint import Endpoint, Endpoints
from turnstream.providers.errors import ModelError
from turnstream.providers.failures import Failure
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest, alternating
from turnstream.providers.sse import FrameSplitter

DIALECTS: dict[str, Dialect] = {
    "anthropic-messages": anthropic_messages,
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
}
MAX_AMENDMENTS = 3
MAX_ERROR_BODY_BYTES = 65_536
MAX_READ_AHEAD_BYTES = 262_144
TRAILER_WAIT_S = 2  # After a whole answer, for its usage and the end of the body.


class HttpProvider:
    """Calls a `Model` at its server, in its dialect. This is the provider to wrap.

    It keeps connections open between calls. Use it in `async with` to close them at the end.
    """

    def __init__(self, model: Model, endpoints: Endpoints | None = None) -> None:
        self.model = model
        self._endpoints = endpoints or Endpoints()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._endpoints.close()

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        model = self.model
        if problem := model.missing_key():
            raise ModelError("final", problem)
        endpoint = self._endpoints.at(model.base_url, DIALECTS[model.api].PATH)
        for amendments in count():
            try:
                await _attempt(endpoint, model, request, draft)
                break
            except Failure as failure:
                if draft.progress or amendments == MAX_AMENDMENTS or not (amended := _amended(request, failure)):
                    raise failure.as_error(
                        endpoint.name, lambda text: endpoint.without_secrets(model.without_secrets(text))
                    ) from None
                request = amended


def _amended(request: ModelRequest, failure: Failure) -> ModelRequest | None:
    """The same request in the form that the server's refusal asks for, if it asks for one."""
    if (allowance := failure.allowance_that_fits()) and allowance < request.max_tokens:
        return replace(request, max_tokens=allowance)
    if failure.wants_alternating_roles() and (messages := alternating(request.messages)) != list(request.messages):
        return replace(request, messages=messages, memo={})
    return None


async def _attempt(endpoint: Endpoint, model: Model, request: ModelRequest, draft: Draft) -> None:
    dialect = DIALECTS[model.api]
    reader = dialect.Reader(request, draft)
    headers = dialect.headers(model.key()) | model.all_headers()
    if request.traceparent:
        headers[TRACEPARENT_HEADER] = request.traceparent
    body = dialect.request_body(model, request)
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
            await _stream(response, reader, deadline, model.stall_timeout_s)
    except TimeoutError:
        if not reader.whole:
            stalled = f"the answer made no progress for {model.stall_timeout_s:g} s (the model's stall_timeout_s)"
            raise Failure(stalled, kind="transient") from None
    except (httpx.RequestError, OSError) as error:
        if not reader.whole:
            kind = type(error).__name__
            lasting = "CERTIFICATE_VERIFY_FAILED" in str(error)
            raise Failure(
                f"{error} ({kind})" if str(error) else kind, kind="final" if lasting else "transient"
            ) from None
    if not reader.ended:
        reader.finish()
    await draft.flush()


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
    splitter, draft, clock = FrameSplitter(), reader.draft, asyncio.get_running_loop().time
    async with aclosing(_network_reads(response.aiter_bytes())) as reads:
        async for data in reads:
            before = (draft.progress, reader.whole)
            try:
                # The end of the body also ends a last frame that lacks its blank line.
                for event, frame in splitter.feed(data or (b"" if reader.ended else b"\n\n")):
                    if not reader.ended:
                        reader.feed(event, frame)
                        if reader.ended:
                            reader.finish()
            finally:
                await draft.flush()
            if (draft.progress, reader.whole) != before:
                deadline.reschedule(clock() + (TRAILER_WAIT_S if reader.whole else stall_timeout_s))


async def _network_reads(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Yield all that has arrived, and at the end b"". httpx yields each HTTP chunk apart, often one per token."""
    arrived = bytearray()
    ready, taken = asyncio.Event(), asyncio.Event()

    async def pump() -> None:
        try:
            async for chunk in chunks:
                arrived.extend(chunk)
                ready.set()
                if len(arrived) >= MAX_READ_AHEAD_BYTES:
                    taken.clear()
                    await taken.wait()
        finally:
            ready.set()

    pumping = asyncio.create_task(pump())
    try:
        while arrived or not pumping.done():
            await ready.wait()
            ready.clear()
            if data := bytes(arrived):
                arrived.clear()
                taken.set()
                yield data
        pumping.result()
        yield b""
    finally:
        pumping.cancel()
        await asyncio.gather(pumping, return_exceptions=True)
