"""The next prompt of an archived session of 10,000 turns, against one of 10 turns with the same context."""

import time
import uuid
from statistics import median

from tests.benchmarks.rig import model_process, rig
from tests.support.waiting import until

SETTINGS = """compaction = { reserve_tokens = 2000, keep_recent_tokens = 400 }
[storage]
archive_after_s = 1
"""


async def prompt_ms(api, session):
    began = time.perf_counter()
    reply = await api.call(session, "prompt", message="Tell me something.", wait=True, requestId=uuid.uuid4().hex)
    assert reply["outcome"] == "completed"
    return (time.perf_counter() - began) * 1000


async def main(rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, more=SETTINGS, context_window=20_000) as system:
            api, sessions, times = system.api, {}, {10: [], 10_000: []}
            for turns in times:
                sessions[turns] = session = await api.create()
                for _ in range(turns):
                    await prompt_ms(api, session)
                await api.call(session, "compact", wait=True)  # Both now send a summary and the same few turns.

            async def all_archived():
                return all(info["archived"] for info in (await api.request("list", {}))["sessions"])

            for _ in range(2 * rounds + 1):
                await until(all_archived, what="archiving", timeout_s=120)
                await system.restart()
                warm = await api.create()
                for _ in range(3):
                    await prompt_ms(api, warm)
                for turns, session in sessions.items():
                    times[turns].append(await prompt_ms(api, session))
    short, long = median(times[10]), median(times[10_000])
    print(f"with cold caches: 10 turns {short:.1f} ms, 10,000 turns {long:.1f} ms, ratio {long / short:.2f}")
