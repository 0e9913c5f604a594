"""A card number, a filter for it, and a search of all that the store holds."""

from base64 import b64encode

from tests.store import raw

CARD = "4111111111111111"


def mask(ctx, text):
    return text.replace(CARD, "[card]")


async def stored(nc, namespace):
    streams = await raw.streams(nc, namespace)
    messages = [message for stream in streams for message in await raw.messages(nc, stream)]
    return b"\n".join(f"{message.subject} {message.headers} ".encode() + message.data for message in messages)


def has_card(data):
    """Also in base64, wherever in a file the number begins."""
    data = data if isinstance(data, bytes) else repr(data).encode()
    return any(one in data for one in [CARD.encode(), *(b64encode(CARD[at : at + 12].encode()) for at in range(3))])
