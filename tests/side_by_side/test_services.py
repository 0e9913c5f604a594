"""Services of both versions in one namespace, with sessions that use nothing new."""

import pytest

from tests.side_by_side import programs
from turnstream import Client
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow

MIXES = {
    "all new": (),
    "old workers": ("turns", "compaction"),
    "old api and fanout": ("api", "fanout"),
}


@pytest.mark.parametrize("old", MIXES.values(), ids=MIXES)
async def test_a_released_program_works_on_any_mix_and_leaves_only_format_1(site, old):
    await site.release(*old)
    await site.checkout(*(service for service in SERVICES if service not in old))
    answer = "release answers" if "turns" in old else "checkout answers"

    told, sessions = await site.old_client(programs.use_every_command, str(site.folder))

    assert told == {
        "answer": answer,
        "streamed": "agent_settled",
        "aborted": True,
        "guest": answer,
        "shell": "hi\n",
        "inspected": 4,
        "fork": answer,
        "listed": ["Renamed"],
        "agents": ["default"],
    }
    for session in sessions:
        await site.check(session)


@pytest.mark.parametrize(("first", "second"), [("release", "checkout"), ("checkout", "release")])
async def test_a_run_is_handed_over_in_the_middle_of_a_tool(site, first, second):
    await getattr(site, second)("api", "fanout")
    leaving = await getattr(site, first)("turns")
    session = await site.session()
    await site.api.call(session, "prompt", message="call gated")
    await site.reached_gate(first)

    await getattr(site, second)("turns")
    await leaving.aclose()
    site.open_gate()

    assert await site.results(session) == [f"{second}: passed"]
    await site.check(session)


async def test_replicas_of_both_versions_share_one_session(site):
    await site.release(*SERVICES)
    await site.checkout(*SERVICES)
    session, answers = await site.session(), []

    while len(answers) < 10 or len(set(answers)) < 2:
        answers.append(await site.run(session, "call echo"))

    assert len(await site.results(session)) == len(answers)
    await site.check(session)


async def test_a_durable_feed_reader_goes_on_in_the_other_version(site):
    await site.checkout(*SERVICES)
    seqs = [event["seq"] for event in await site.api.events(await site.session("Hello."))]
    new_client = Client(site.api.nc, site.api.namespace)

    read = await site.old_client(programs.read_durably, "audit", 2)
    read += await programs.read_durably(new_client, "audit", 2)
    read += await site.old_client(programs.read_durably, "audit", len(seqs) - 4)

    # The release's reader does not wait until the server has taken back what it left, so the order may change.
    assert sorted(read) == seqs
