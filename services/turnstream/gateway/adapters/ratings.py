"""The route by which a user rates an answer. No protocol has one of its own, so all share this."""

import re

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from turnstream.gateway.adapters.chat import Chat
from turnstream.gateway.adapters.serving import Gateway
from turnstream.gateway.responses import reply, status_of
from turnstream.protocol.ai_sdk import Rating
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import clip


async def rate(gateway: Gateway, request: Request) -> Response:
    try:
        caller = gateway.admit(request)
        async with gateway.requests.body(request) as body, gateway.while_wanted(request, caller):
            try:
                rating = msgspec.convert(body, Rating)
            except msgspec.ValidationError as error:
                raise CommandError("invalid_request", f"{error}. Send `messageId`, and `score` from -1 to 1.") from None
            # In each protocol, the ids of an answer's messages and of its task begin with that of the input.
            input_id = re.split(r"[-.]", rating.message_id, maxsplit=1)[0]
            chat = await Chat.open(caller, request.path_params["chat"])
            await chat.rate(input_id, rating.score, rating.comment)
    except CommandError as error:
        return PlainTextResponse(clip(error.message, 2_000), *status_of(error))
    return reply({})
