import json
from types import SimpleNamespace

from nats.aio.client import Client

from turnstream.bus.streams import Streams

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
