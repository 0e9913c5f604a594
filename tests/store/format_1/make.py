"""Made the sample store beside it, with `python -m tests.store.format_1.make`.

The sample stands for the stores that users have, so it is never made again. A later format gets a folder of its own.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from tests.store import raw
from tests.store.rig import call, rigged
from tests.support.nats import NatsServer

FOLDER = Path(__file__).parent
NAMESPACE = "sample"
_SETTINGS = ("name", "subjects", "retention", "storage", "max_age", "max_msgs_per_subject", "duplicate_window")
_SETTINGS += ("deny_delete", "deny_purge")


async def populate(rig):
    """Returns each session's id, by its part in the sample."""
    live = await rig.session(call("repeat", text="a text to repeat", times=2), key="ticket-1", metadata={"n": 1})
    archived = await rig.session("Hello.", "A long one. " * 400, name="Archived, with a snapshot")
    await rig.api.call(archived, "compact", wait=True)
    woken, waiting, deleted = await rig.session("Before."), await rig.session(), await rig.session("Forked from.")
    await rig.ask_for_refund(waiting)
    fork = await rig.fork(deleted)
    await rig.api.call(deleted, "delete", wait=True)
    await rig.archive(archived, woken, waiting)
    await rig.run(woken, "After.", requestId="request-1")
    await rig.api.call(woken, "follow_up", message="Still queued.")
    return {"live": live, "archived": archived, "woken": woken, "waiting": waiting, "fork": fork, "deleted": deleted}


async def dump(rig):
    """A line for each stream's configuration, followed by a line for each of its messages."""
    for stream in await raw.streams(rig.nc, NAMESPACE):
        config = (await raw.api(rig.nc, f"STREAM.INFO.{stream}"))["config"]
        yield {"stream": {name: config[name] for name in _SETTINGS}}
        # The feed is a copy that expires, and would be most of the sample.
        for subject, headers, data in [] if stream.endswith("_EVENTS") else await raw.messages(rig.nc, stream):
            yield {"subject": subject, "headers": headers, "data": data.decode()}


async def main(url):
    async with rigged(url, NAMESPACE) as rig:
        sessions, expected = await populate(rig), {}
        for part, session in sessions.items():
            await rig.feed(session)
            expected[part] = {"sessionId": session, "events": await rig.events(session)}
            if part != "deleted":
                expected[part]["state"] = await rig.state(session)
        await rig.stop()
        _write("store.jsonl", [line async for line in dump(rig)])
        _write("expected.jsonl", [{"part": part} | fields for part, fields in expected.items()])


def _write(name, lines):
    with (FOLDER / name).open("x") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, NatsServer(scratch) as server:
        asyncio.run(main(server.url))
