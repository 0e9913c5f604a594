"""The room that a session of 300 runs takes with `record_requests`, against the room without. The bound is 1.5."""

import random
from hashlib import sha256

from tests.benchmarks.rig import model_process, rig
from tests.benchmarks.speed import TEXT_PROMPT, TOOL_PROMPT, timed_run
from tests.support.model_server import APIS

RUNS = 300
WORKLOADS = {
    "text": lambda _: TEXT_PROMPT,
    "a tool call": lambda _: TOOL_PROMPT,
    "2 kB prompts": lambda noise: noise.randbytes(1_000).hex(),
}


async def measure(model_url, api, record):
    """The bytes of each workload's stream, and the mean time of its last 20 runs."""
    async with rig(model_url, api=api, more=f"record_requests = {str(record).lower()}", fsync=False) as system:
        found, noise = {}, random.Random(1)
        for name, prompt in WORKLOADS.items():
            times = [await timed_run(system, name, prompt(noise)) for _ in range(RUNS)]
            found[name] = system.stored_bytes(name), sum(times[-20:]) / 20
            if record:
                await check_a_request(system, name)
        return found


async def check_a_request(system, name):
    session = system.session_id(name)
    head = (await system.api.call(session, "get_state"))["seq"]
    answer = (await system.api.call(session, "get_messages", after=head - 10))["messages"][-1]
    reply = await system.api.call(session, "get_request", seq=answer["seq"])
    assert sha256(reply["body"].encode()).hexdigest() == answer["requestHash"]


async def main(_rounds):
    with model_process("--no-record") as model_url:
        for api in APIS:
            plain, recorded = [await measure(model_url, api, record) for record in (False, True)]
            for name in WORKLOADS:
                (before, before_ms), (after, after_ms) = plain[name], recorded[name]
                print(
                    f"{api}, {name}: {before / 1e3:,.0f} kB, then {after / 1e3:,.0f} kB, ratio {after / before:.2f}; "
                    f"a late run takes {before_ms:.0f} ms, then {after_ms:.0f} ms",
                    flush=True,
                )
                assert after <= 1.5 * before
