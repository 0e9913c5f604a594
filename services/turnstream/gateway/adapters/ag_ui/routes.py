"""The one route of AG-UI."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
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
from turnstream.gateway.adapters.caller import Caller
from turnstream.gateway.adapters.chat import Chat, Redo
from turnstream.gateway.adapters.chat_log import Page
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.from_user import UserInput
from turnstream.gateway.adapters.serving import AnswerStream, Gateway
from turnstream.gateway.responses import status_of
from turnstream.gateway.streams.response import HEADERS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import clip

# These are about the caller or the service and not about the run, so proxies and clients should see their status.
_HTTP_ERRORS = ("forbidden", "unknown_agent", "unavailable")

_encoder = EventEncoder()


def application(gateway: Gateway) -> ASGIApp:
    async def respond(request: Request) -> Response:
        run = None
        try:
            caller = gateway.admit(request)
            async with gateway.requests.body(request) as body, gateway.while_wanted(request, caller):
                run = requests.parse(body)
                return AnswerStream(gateway, caller, await _begin(caller, run), lambda error: _frames([_error(error)]))
        except CommandError as error:
            if not run or error.code in _HTTP_ERRORS:
                return Response(_error(error).model_dump_json(by_alias=True), *status_of(error), "application/json")
            frames = _frames([_started(run), _error(error)])
            return Response(frames, headers=HEADERS, media_type=AnswerStream.media_type)

    return request_response(respond)


async def _begin(caller: Caller, run: ag.RunAgentInput) -> AsyncGenerator[bytes, None]:
    """Send the commands for what is new in the request, and return the events that answer it."""
    caller = replace(caller, call_owners=requests.call_owners(run))
    chat, user_input = await Chat.open(caller, run.thread_id), requests.user_input_in(run)
    if before := requests.wanted_page(run):
        return _only(_earlier_page(run, await chat.page(before)))
    await chat.reply(requests.replies_in(run, chat.transcript.asking, chat.transcript.current))
    exchange = chat.last
    if user_input and not (exchange and any(step.steer and step.steer.id == user_input.id for step in exchange.steps)):
        exchange, is_behind = await _say(chat, run, user_input)
    elif exchange:
        is_behind = all(message.id != exchange.user_input.id for message in run.messages)
    else:
        return _only(_whole_run(run, [ag.MessagesSnapshotEvent(messages=[])]))

    await chat.add_ratings([exchange])
    events, opening = Events(exchange, () if is_behind else requests.copy_of(exchange, run)), list[ag.BaseEvent]()
    if is_behind and user_input:
        # The client appends what it lacks, so its new message is taken out first, and then put back at the end.
        opening.append(ag.MessagesSnapshotEvent(messages=[]))
    if is_behind or not events.follows_on:
        opening.append(
            events.restart(replay=bool(user_input) or not exchange.ending or exchange.user_input.attempt == run.run_id)
        )
    return _stream(chat, exchange, events, run, opening)


async def _say(chat: Chat, run: ag.RunAgentInput, user_input: UserInput) -> tuple[Exchange, bool]:
    """The message's exchange, and whether the client lacks any of what came before it."""
    is_up_to_date = not chat.last or _has_all_of(chat.last, run)
    known = chat.transcript.by_message(user_input.id) if is_up_to_date else await chat.find(user_input.id)
    redo: Redo | None = "edit" if known else None  # It is no edit if `say` finds the content to be the same.
    redo = "regenerate" if requests.wants_regeneration(run) else redo
    exchange = await chat.say(user_input, requests.client_tools(run), redo, keep_approvals=True)
    if exchange is known is chat.last and exchange.outcome == "failed" and exchange.user_input.attempt != run.run_id:
        await chat.retry(run.run_id)
    return exchange, not (known or is_up_to_date)


def _has_all_of(exchange: Exchange, run: ag.RunAgentInput) -> bool:
    posted = {message.id for message in run.messages}
    spoken = [one for one in messages_of(exchange, exchange.steps) if one.role in ("user", "assistant")]
    return exchange.ending is not None and all(one.id in posted for one in spoken)


async def _stream(
    chat: Chat, exchange: Exchange, events: Events, run: ag.RunAgentInput, opening: list[ag.BaseEvent]
) -> AsyncGenerator[bytes, None]:
    yield _frames([_started(run)])
    yield await _with_history(chat, exchange, run, opening)
    async with aclosing(chat.follow(exchange, make_way=True)) as changes:
        async for _ in changes:
            yield await _with_history(chat, exchange, run, list(events.advance()))
    yield _frames(events.finish(run.thread_id, run.run_id))


async def _with_history(chat: Chat, exchange: Exchange, run: ag.RunAgentInput, events: list[ag.BaseEvent]) -> bytes:
    """A snapshot replaces all the client's messages, so the last page is read for it, and only for it."""
    if not (snapshots := [event for event in events if isinstance(event, ag.MessagesSnapshotEvent)]):
        return _frames(events)
    page = await chat.page()
    if exchange.boundary and all(one.id != exchange.id for one in page.exchanges):
        page = await chat.page(exchange.boundary + 1)
    earlier = _messages(takewhile(lambda one: one.id != exchange.id, page.exchanges))
    posted_ids = [message.id for message in run.messages]
    if page.before and earlier and earlier[0].id in posted_ids:  # The client keeps the older ones that it has.
        earlier[:0] = run.messages[: posted_ids.index(earlier[0].id)]
    for snapshot in snapshots:
        snapshot.messages[:0] = earlier
    return _frames([*events, *_more(page)])


def _earlier_page(run: ag.RunAgentInput, page: Page) -> bytes:
    """A run that only puts the page in front of the client's messages."""
    ids = {message.id for message in _messages(page.exchanges)}
    held = [message for message in run.messages if message.id not in ids]
    return _whole_run(run, [ag.MessagesSnapshotEvent(messages=[*_messages(page.exchanges), *held]), *_more(page)])


def _messages(exchanges: Iterable[Exchange]) -> list[ag.Message]:
    return [message for one in exchanges for message in messages_of(one, one.shown_steps)]


def _more(page: Page) -> list[ag.BaseEvent]:
    return [ag.CustomEvent(name="before", value=page.before)] if page.before else []


def _whole_run(run: ag.RunAgentInput, events: list[ag.BaseEvent]) -> bytes:
    finished = ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id, outcome=ag.RunFinishedSuccessOutcome())
    return _frames([_started(run), *events, finished])


def _started(run: ag.RunAgentInput) -> ag.RunStartedEvent:
    return ag.RunStartedEvent(thread_id=run.thread_id, run_id=run.run_id, protocol_version=ag.PROTOCOL_VERSION)


async def _only(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


def _error(error: CommandError) -> ag.RunErrorEvent:
    return ag.RunErrorEvent(message=clip(error.message, 2_000), code=error.code)


def _frames(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()
