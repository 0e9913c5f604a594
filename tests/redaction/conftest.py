import json
import re
from base64 import b64decode
from contextlib import suppress

import pytest

from tests.store import raw
from tests.store.conftest import rig, spare  # noqa: F401
from tests.workspace.conftest import office  # noqa: F401

CARD = "4111 1111 1111 1111"


async def holders_of(nc, namespace, text=CARD):
    """The subjects of all stored messages that hold the text, as it stands or in base64."""

    def has(data):
        decoded = []
        for blob in re.findall(rb'"data":"([^"]+)"', data):
            with suppress(ValueError):
                decoded.append(b64decode(blob))
        return any(spelling.encode() in one for one in (data, *decoded) for spelling in (text, json.dumps(text)[1:-1]))

    stored = [message for name in await raw.streams(nc, namespace) for message in await raw.messages(nc, name)]
    return [message.subject for message in stored if has(message.data)]


@pytest.fixture
def holders(rig):  # noqa: F811
    return lambda text=CARD: holders_of(rig.nc, rig.namespace, text)


async def redact(rig, session_id, **fields):  # noqa: F811
    fields = fields if {"seq", "path", "text"} & fields.keys() else fields | {"text": CARD}
    return await rig.api.call(session_id, "redact", **{"wait": True} | fields)


def without_card(value):
    return json.loads(json.dumps(value).replace(CARD, "[redacted]"))
