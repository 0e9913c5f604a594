"""JetStream as an outsider sees it, with none of the store's code."""

import asyncio
import json
from base64 import b64decode
from typing import NamedTuple

_AT_ONCE = 256
_NO_MESSAGE, _NO_STREAM = 10037, 10059


class Message(NamedTuple):
    subject: str
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)


class Refusal(Exception):
    pass


async def api(nc, call, body=None, *, allow=()):
    reply = json.loads((await nc.request(f"$JS.API.{call}", json.dumps(body).encode() if body else b"", 10)).data)
    if "error" in reply and reply["error"]["err_code"] not in allow:
        raise Refusal(f"{call}: {reply['error']}")
    return reply


async def streams(nc, namespace, kind=""):
    """The names of the namespace's streams, or of those that go on with `kind`."""
    names = (await api(nc, "STREAM.NAMES", {"subject": f"{namespace}.>"}))["streams"] or []
    return sorted(name for name in names if name.startswith(f"{namespace.upper()}_{kind}"))


async def messages(nc, stream):
    if not (state := (await api(nc, f"STREAM.INFO.{stream}", allow=[_NO_STREAM])).get("state")):
        return []
    seqs, found = range(max(1, state["first_seq"]), state["last_seq"] + 1), []
    for start in range(0, len(seqs), _AT_ONCE):
        replies = await asyncio.gather(
            *(
                api(nc, f"STREAM.MSG.GET.{stream}", {"seq": seq}, allow=[_NO_MESSAGE, _NO_STREAM])
                for seq in seqs[start : start + _AT_ONCE]
            )
        )
        found += [_decoded(reply["message"]) for reply in replies if "message" in reply]
    return found


async def load(nc, lines, skipped):
    """Make the streams of a stored sample, without the messages whose subject has one of the `skipped` parts."""
    for line in lines:
        if config := line.get("stream"):
            await api(nc, f"STREAM.CREATE.{config['name']}", config)
        elif not any(part in line["subject"] for part in skipped):
            # The conditions of the first write mean nothing to a copy.
            headers = {name: value for name, value in line["headers"].items() if not name.startswith("Nats-")}
            await nc.jetstream().publish(line["subject"], line["data"].encode(), headers=headers or None)


async def feed(nc, namespace, session_id=None):
    found = await messages(nc, f"{namespace.upper()}_EVENTS")
    return [message for message in found if session_id in (None, message.subject.split(".")[2])]


def first_appearances(feed_messages):
    """One session's events, without the repeats that the feed allows."""
    events = {}
    for message in feed_messages:
        events.setdefault((event := message.json)["seq"], event)
    return list(events.values())


def _decoded(stored):
    lines = b64decode(stored.get("hdrs", "")).decode().split("\r\n")[1:]
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines if line)}
    return Message(stored["subject"], headers, b64decode(stored.get("data", "")))
