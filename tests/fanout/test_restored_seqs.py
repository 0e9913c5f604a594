from tests.store import raw
from tests.store.rig import rigged
from turnstream.protocol.wire import encode
from turnstream.store.format.commits import Announcement


async def test_the_feed_drops_a_repeat_but_not_another_event_with_the_same_seq(nats_url, namespace):
    async with rigged(nats_url, namespace) as rig:
        for time in (1, 1, 2):
            event = Announcement("turn_start", 7, time, encode({"time": time}))
            await rig.store.feed.publish("s1", [("hash", event)])

        messages = await raw.feed(rig.nc, namespace)
        assert [(message.json["time"], message.headers["ce-id"]) for message in messages] == [(1, "7:1"), (2, "7:2")]
