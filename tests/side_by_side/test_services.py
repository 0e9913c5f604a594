"""Services of both versions in one namespace, with sessions that use nothing new."""

import pytest

from tests.side_by_side import programs
from turnstream.engine.inputs import LONG_QUEUE
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow

MIXES = {
    "all new": (),
    "old workers": ("turns", "compaction"),
    "old api": ("api",),
    "old api and fanout": ("api", "fanout"),
    "all old": SERVICES,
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


async def test_the_release_delivers_a_long_queue_whose_last_inputs_have_no_update(site):
    await site.checkout("api", "fanout")
    await site.release("turns")
    session, texts = await site.session(), [f"Steer {number}." for number in range(LONG_QUEUE + 5)]
    for text in texts:
        await site.api.call(session, "steer", message=text)

    assert await site.run(session, "Go.") == "release answers"

    messages = (await site.api.call(session, "get_messages", limit=1_000))["messages"]
    assert [message["content"][0]["text"] for message in messages[1:-1]] == texts
    await site.check(session)
