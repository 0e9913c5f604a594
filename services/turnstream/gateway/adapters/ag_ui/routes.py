"""The one route of AG-UI."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import takewhile

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import request_response
from starlette.types import ASGIApp

from turnstream.gateway.adapters.ag_ui import requests
from turnstream.gateway.adapters.ag_ui.events import Events
from turnstream.gateway.adapters.ag_ui.messages import messages_of
from turnstream.gateway.adapters.chat import Caller, Chat, Redo
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.serving import AnswerStream, Desk
from turnstream.gateway.responses import status_of
from turnstream.gateway.streams import HEADERS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import clip

# These are about the caller or the service and not about the run, so proxies and clients should see their status.
_HTTP_ERRORS = ("forbidden", "unknown_agent", "unavailable")

_encoder = EventEncoder()


def application(desk: Desk) -> ASGIApp:
    async def respond(request: Request) -> Response:
        run = None
        try:
            caller = desk.admit(request)
            async with desk.requests.body(request) as body, desk.while_wanted(request, caller):
                run = requests.parse(body)
                return AnswerStream(desk, caller, await _begin(caller, run), lambda error: _frames([_error(error)]))
        except CommandError as error:
            if not run or error.code in _HTTP_ERRORS:
                return Response(_error(error).model_dump_json(by_alias=True), *status_of(error), "application/json")
            started = ag.RunStartedEvent(thread_id=run.thread_id, run_id=run.run_id)
            return Response(_frames([started, _error(error)]), headers=HEADERS, media_type=AnswerStream.media_type)

    return request_response(respond)


async def _begin(caller: Caller, run: ag.RunAgentInput) -> AsyncGenerator[bytes, None]:
    """Send the commands for what is new in the request, and return the events that answer it."""
    chat, said = await caller.open(run.thread_id), requests.said_in(run)
    before = chat.last
    has_history = not before or bool(before.ending and _has_all_of(before, run))
    await chat.reply(requests.replies_in(run, chat.transcript.asking, chat.transcript.current))
    if said and not any(step.steer and step.steer.id == said.id for step in (before.steps if before else ())):
        known = chat.transcript.by_message(said.id) if has_history else await chat.find(said.id)
        redo: Redo | None = "edit" if known and known.said.digest != said.digest else None
        redo = "regenerate" if requests.wants_regeneration(run) else redo
        exchange: Exchange | None = await chat.say(said, requests.client_tools(run), redo, keep_approvals=True)
        if known is exchange is chat.last and known and known.outcome == "failed" and known.said.attempt != run.run_id:
            await chat.retry(run.run_id)
        has_history = has_history or bool(redo and known) or bool(before and before.id == (exchange and exchange.id))
    else:
        exchange = chat.last
        has_history = bool(exchange and any(message.id == exchange.said.id for message in run.messages))

    opening: list[ag.BaseEvent] = [ag.RunStartedEvent(thread_id=run.thread_id, run_id=run.run_id)]
    if not exchange:
        finished = ag.RunFinishedEvent(
            thread_id=run.thread_id, run_id=run.run_id, outcome=ag.RunFinishedSuccessOutcome()
        )
        return _only(_frames([*opening, ag.MessagesSnapshotEvent(messages=[]), finished]))
    events = Events(exchange, requests.copy_of(exchange, run) if has_history else ())
    if not (has_history and events.follows_on):
        opening.append(events.restart(replay=not exchange.ending or exchange.said.attempt == run.run_id or bool(said)))
    return _stream(chat, exchange, events, opening, run.thread_id, run.run_id)


def _has_all_of(exchange: Exchange, run: ag.RunAgentInput) -> bool:
    posted = {message.id for message in run.messages}
    return all(one.id in posted for one in messages_of(exchange, exchange.steps) if one.role in ("user", "assistant"))


async def _stream(
    chat: Chat, exchange: Exchange, events: Events, opening: list[ag.BaseEvent], thread_id: str, run_id: str
) -> AsyncGenerator[bytes, None]:
    yield await _with_history(chat, exchange, opening)
    async with aclosing(chat.follow(exchange, make_way=True)) as changes:
        async for _ in changes:
            yield await _with_history(chat, exchange, list(events.advance()))
    yield _frames(events.finish(thread_id, run_id))


async def _with_history(chat: Chat, exchange: Exchange, events: list[ag.BaseEvent]) -> bytes:
    """A snapshot replaces all the client's messages, so the earlier exchanges are read for it, and only for it."""
    for event in events:
        if isinstance(event, ag.MessagesSnapshotEvent):
            earlier = takewhile(lambda one: one.id != exchange.id, await chat.history())
            event.messages[:0] = [message for one in earlier for message in messages_of(one, one.shown_steps)]
    return _frames(events)


async def _only(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


def _error(error: CommandError) -> ag.RunErrorEvent:
    return ag.RunErrorEvent(message=clip(error.message, 2_000), code=error.code)


def _frames(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()
