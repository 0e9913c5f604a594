import json
from types import SimpleNamespace

import pytest
from nats.aio.client import Client

from turnstream.bus.core import NoAnswer
from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import Streams
from turnstream.protocol.errors import CommandError

PAGE = 256
TIME = "2026-01-01T00:00:00Z"


async def test_a_listing_has_every_stream_that_outlasts_it_though_others_are_dropped_between_its_pages():
    names = [f"S{number:04}" for number in range(1_000)]

    async def list_page_then_drop_some(_subject, body, *_):
        page = names[json.loads(body)["offset"] :][:PAGE]
        infos = [{"config": {"name": one}, "created": TIME, "state": {"last_seq": 1, "last_ts": TIME}} for one in page]
        reply = json.dumps({"streams": infos, "total": len(names)})
        del names[:30]
        return reply.encode()

    stats = await Streams(SimpleNamespace(request=list_page_then_drop_some, nc=Client()), 1).stats("*")

    assert {stat.name for stat in stats} >= set(names)


async def test_a_stream_whose_servers_are_silent_hides_no_other_and_fails_only_a_listing_that_must_be_whole(
    monkeypatch,
):
    monkeypatch.setattr(RetryDeadline, "passed", True)

    async def answer_after_four_seconds(_subject, body, _headers, timeout_s):
        if timeout_s <= 4:
            raise NoAnswer("timed out")
        up = {"config": {"name": "UP"}, "created": TIME, "state": {"last_seq": 1, "last_ts": TIME}}
        page = {"streams": [up]} if json.loads(body)["offset"] else {"streams": [], "missing": ["DOWN"]}
        return json.dumps(page | {"total": 2}).encode()

    streams = Streams(SimpleNamespace(request=answer_after_four_seconds, nc=Client()), 1)

    assert [stat.name for stat in await streams.stats("*")] == ["UP"]
    with pytest.raises(CommandError, match="DOWN"):
        await streams.stats("*", whole=True)
