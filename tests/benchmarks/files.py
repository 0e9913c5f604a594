"""A run beside 10,000 files, and what a file of 100 MB costs in memory, in others' time and on the disk.

Also what an upload adds to each later turn.
"""

import asyncio
import io
import random
from statistics import median

import turnstream
from tests.benchmarks.rig import model_process, rig
from tests.benchmarks.speed import timed_run
from turnstream.engine.prompt.tokens import tokens_in
from turnstream.protocol.wire import split

FILES, LARGE_BYTES, UPLOAD_BYTES = 10_000, 100_000_000, 5_000_000


async def many_files(system, client, rounds):
    times = {"none": [], "many": []}
    for name in times:
        await timed_run(system, name)
    files = (await client.open_session(system.session_id("many"))).files
    for batch in split(range(FILES), 16):
        await asyncio.gather(*(files.write(f"/notes/{number}.txt", str(number)) for number in batch))
    for _ in range(20 * rounds):
        for name, taken in times.items():
            taken.append(await timed_run(system, name))
    none, many = map(median, times.values())
    print(f"a run with no files and with {FILES:,}: {none:.1f} ms, {many:.1f} ms, ratio {many / none:.2f}")


async def large_file(system, client):
    def disk_bytes():
        return sum(file.stat().st_size for file in system.server.directory.rglob("*.blk"))

    async def write_and_read():
        await files.write("/large", data)
        await files.read_into("/large", io.BytesIO())

    files, data = (await client.create_session()).files, random.randbytes(LARGE_BYTES)
    usual = median([await timed_run(system, "other") for _ in range(30)])
    rss_mb, empty, meanwhile, peak_mb = system.rss_mb(), disk_bytes(), [], 0
    transfer = asyncio.create_task(write_and_read())
    while not transfer.done():
        meanwhile.append(await timed_run(system, "other"))
        peak_mb = max(peak_mb, system.rss_mb())
    await transfer
    once = disk_bytes()
    await files.write("/again", data)
    print(f"writing and reading 100 MB: the services grow by {peak_mb - rss_mb:.0f} MB")
    print(f"another session's runs meanwhile: ratio {median(meanwhile) / usual:.1f} ({len(meanwhile)} runs)")
    print(f"the disk, with the feed and those runs: {(once - empty) / LARGE_BYTES:.2f} times the file")
    print(f"the same bytes again add {(disk_bytes() - once) / LARGE_BYTES:.2f} times the file")


async def turn_after_upload(client):
    async def request_tokens(*files):
        session = await client.create_session()
        await session.run(turnstream.Input("Here are the sales.", files=files))
        await session.run("What do you see?")
        answer = [event for event in await session.events() if event.type == "message_end"][-1]
        return tokens_in(await session.get_request(answer.seq))

    row = "2026-03-01,Lisbon,99\n"
    without = await request_tokens()
    more = await request_tokens(turnstream.File.of("sales.csv", row * (UPLOAD_BYTES // len(row)))) - without
    print(f"a turn after an upload of 5 MB: about {more} tokens more than the {without} without it")


async def main(rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, more="workspace = true") as system, turnstream.connect(system.server.url) as client:
            await large_file(system, client)
            await many_files(system, client, rounds)
        recording = "workspace = true\nrecord_requests = true"
        async with rig(model_url, more=recording) as system, turnstream.connect(system.server.url) as client:
            await turn_after_upload(client)
