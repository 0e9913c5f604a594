"""Mints user tokens over NATS, for a backend that does not hold the main token."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.msg import Msg

from turnstream.gateway.access import user_tokens
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import ErrorDetail, ErrorReply
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.wire import encode, parse_object


@asynccontextmanager
async def minting(nc: Nats, subjects: Subjects, secret: str | None) -> AsyncIterator[None]:
    async def answer(request: Msg) -> None:
        # The requester chooses the reply's subject, and must not get to publish with the service's rights.
        if not request.reply or request.reply.startswith(("$", f"{subjects.namespace}.")):
            return
        try:
            reply = encode(user_tokens.mint(secret, parse_object(request.data)))
        except CommandError as error:
            reply = encode(ErrorReply(error=ErrorDetail(code=error.code, message=error.message)))
        await nc.publish(request.reply, reply)

    subscription = await nc.subscribe(subjects.user_tokens, queue="gateway", cb=answer)
    try:
        yield
    finally:
        with suppress(nats.errors.Error):
            await subscription.unsubscribe()
