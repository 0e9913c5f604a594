"""The routes of `useChat`: send, resume, load and stop."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from turnstream.gateway.adapters.ai_sdk import requests
from turnstream.gateway.adapters.ai_sdk.chunks import Chunks
from turnstream.gateway.adapters.ai_sdk.messages import STALE, ui_messages
from turnstream.gateway.adapters.caller import Caller
from turnstream.gateway.adapters.chat import Chat
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.reading import EARLIER_HEADER, page_cursor
from turnstream.gateway.adapters.serving import AnswerStream, Gateway
from turnstream.gateway.responses import reply, status_of
from turnstream.protocol.ai_sdk import PostedMessage
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, clip, encode

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
_DONE = b"data: [DONE]\n\n"

_Endpoint = Callable[[Request, Caller], Awaitable[Response]]


class AiSdk:
    """`version` is the oldest version of the SDK that must be able to read the chunks."""

    def __init__(self, gateway: Gateway, version: float) -> None:
        self._gateway, self._version = gateway, version
        # Whether a resumed stream may hold several answers, each of which replaces the client's copy wherever it is.
        self._takes_several = version >= 7.1

    def routes(self, base: str) -> list[Route]:
        return [
            self._route(base, "POST", self._send),
            self._route(f"{base}/{{chat:path}}/stream", "GET", self._resume),
            self._route(f"{base}/{{chat:path}}/messages", "GET", self._messages),
            self._route(f"{base}/{{chat:path}}/stop", "POST", self._stop),
        ]

    def _route(self, path: str, method: str, endpoint: _Endpoint) -> Route:
        async def respond(request: Request) -> Response:
            try:
                return await endpoint(request, self._gateway.admit(request))
            except CommandError as error:
                # The SDK makes the body its error's message, which pages show as it is.
                return PlainTextResponse(clip(error.message, 2_000), *status_of(error))

        return Route(path, respond, methods=[method])

    async def _send(self, request: Request, caller: Caller) -> Response:
        async with self._gateway.requests.body(request) as body, self._gateway.while_wanted(request, caller):
            posted = requests.parse(body)
            chat, continued = await Chat.open(caller, posted.id), requests.continued_by(posted)
            if continued:
                exchange = await chat.find_input(continued.id.removesuffix("-answer"))
                await chat.reply(requests.replies_in(posted, chat.transcript.exchanges))
            else:
                user_input = requests.user_input_in(posted)
                await chat.reply(requests.replies_in(posted, chat.transcript.exchanges))
                exchange = await chat.say(user_input, requests.client_tools(posted), requests.redo_of(posted))
        if not exchange:
            raise CommandError("invalid_request", "The last message is no answer of this chat. Send a user's message.")
        return self._stream(caller, chat, [exchange], continued, make_way=True)

    async def _resume(self, request: Request, caller: Caller) -> Response:
        async with self._gateway.while_wanted(request, caller):
            chat = await Chat.open(caller, request.path_params["chat"])
        exchanges = chat.reachable(chat.transcript.exchanges)
        unfinished = [one for one in exchanges if not one.ending]
        if request.query_params.get("finished") != "true":
            exchanges = unfinished
        elif self._takes_several:  # Any answer of the last run may have ended while the client was away.
            exchanges = [one for one in exchanges if one.steps or one.outcome != "completed"]
        else:
            exchanges = unfinished or exchanges[-1:]
        if not exchanges:
            return Response(status_code=204, headers={"Cache-Control": "no-store"})
        await chat.add_ratings(exchanges)  # The replayed answer replaces the client's copy.
        return self._stream(caller, chat, exchanges, None, make_way=False)

    async def _messages(self, request: Request, caller: Caller) -> Response:
        several = self._takes_several
        async with self._gateway.while_wanted(request, caller):
            chat = await Chat.open(caller, request.path_params["chat"])
            page = await chat.page(page_cursor(request.query_params.get("before")), with_partial=several)
        exchanges = chat.reachable(page.exchanges) if several else []
        stale_ids = {one.id for one in exchanges if not (one.ending or one.is_paused(beside_other_waits=False))}
        headers = {EARLIER_HEADER: str(page.before)} if page.before else None
        return reply(ui_messages(page.exchanges, self._version, stale_ids), headers=headers)

    async def _stop(self, request: Request, caller: Caller) -> Response:
        async with self._gateway.while_wanted(request, caller):
            await (await Chat.open(caller, request.path_params["chat"])).stop()
        return reply({})

    def _stream(
        self, caller: Caller, chat: Chat, exchanges: list[Exchange], posted: PostedMessage | None, make_way: bool
    ) -> Response:
        sent = exchanges if self._takes_several else exchanges[:1]

        async def events() -> AsyncGenerator[bytes, None]:
            for exchange in sent:
                chunks = Chunks(exchange, self._version, posted)
                yield _frames(chunks.start())
                # The SDK's helpers send an approval only once the other calls of its step have ended.
                async with aclosing(chat.follow(exchange, make_way=make_way, beside_other_waits=False)) as changes:
                    async for _ in changes:
                        yield _frames(chunks.advance())
                # If there is more than this stream can hold, the mark has the client ask again.
                more = [STALE] if len(sent) < len(exchanges) and exchange.ending else []
                yield _frames([*more, *chunks.finish()])
                if not exchange.ending and chat.waits_for_user(exchange):
                    break
            # An error goes last, since the client reads no further.
            yield _frames([_error(exchange.error)] if exchange.outcome == "failed" else []) + _DONE

        return AnswerStream(self._gateway, caller, events(), _cut_short, _HEADERS)


def _cut_short(error: CommandError) -> bytes:
    stale = [STALE] if error.code == "unavailable" else []
    return _frames([*stale, _error(error.message)])


def _error(text: str) -> JsonObject:
    return {"type": "error", "errorText": text}


def _frames(chunks: Iterable[JsonObject]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(chunk) for chunk in chunks])
