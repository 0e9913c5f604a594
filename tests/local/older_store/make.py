"""Made `store.tar.gz`: the files of the local server, as turnstream 0.2 and nats-server 2.9.10 wrote them.

It stands for the stores that users have, so it is never made again.
"""

import asyncio
import tarfile
import tempfile
from pathlib import Path

import turnstream
from turnstream import Agent, Storage, tool

ARCHIVE = Path(__file__).with_name("store.tar.gz")


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


def serving(data):
    lasting = Storage(archive_after_s=10**9, feed_retention_s=3_650 * 86_400)  # The sample grows old.
    return turnstream.serve([Agent(name="default", tools=[refund])], data=data, storage=lasting)


async def populate(data):
    async with serving(data) as client:
        talk = await client.create_session(key="talk")
        await talk.run("First.")
        await talk.run("Second.")
        async with client.feed(durable="desk", types=["input_finished"]) as feed:
            await anext(aiter(feed))
        async for event in (await client.create_session(key="waiting")).stream('call refund {"order": 7}'):
            if event.type == "approval_requested":
                break


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:gz") as archive:
        asyncio.run(populate(scratch))
        archive.add(Path(scratch, "nats/jetstream"), "nats/jetstream")
