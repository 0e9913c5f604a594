"""The support desk is killed at each stage, and started again."""

import asyncio

import pytest

import turnstream

pytestmark = pytest.mark.slow

STAGES = [
    "have arrived",
    "asks: Which",
    "asks: A reminder",
    "The researcher",
    "The warehouse",
    "The reviewer",
    "resolved",
]
PLAY = ("-u", "support_desk/play.py")


async def killed_at(programs, stage, folder):
    process = await programs.start(*PLAY, folder)
    while stage not in (line := await programs.next_line(process)):
        assert line, f"It ended before: {stage}"
    await programs.kill(process)
    await programs.run(*PLAY, folder)


async def check(folder):
    async with turnstream.serve([], data=folder) as client:
        sessions = [info async for info in client.sessions()]
        tickets = {info.key: info for info in sessions if info.key}
        assert {key: info.tenant for key, info in tickets.items()} == {"A-1": "acme", "G-1": "globex"}
        parents = sorted(info.spawned_by.session_id for info in sessions if not info.key)
        assert parents == sorted(info.session_id for info in tickets.values())
        for key, info in tickets.items():
            log = await (await client.open_session(info.session_id)).events()
            ended = [event for event in log if event.type == "tool_execution_end" and event.tool_name != "ask_user"]
            assert [end.tool_name for end in ended] == [
                "nudge_if_silent",
                "researcher",
                "inspect",
                "refund",
                "final_result",
            ]
            assert ended[3].args == {"order": 7, "cents": 4_500}
            answers = [event for event in log if event.type == "input_finished" and event.outcome == "completed"]
            assert [answer.output["refunded_cents"] for answer in answers] == [4_500]
            # The customer who answers at once is nudged too if the desk is down for three of its short days.
            assert sum(event.type == "timer_fired" for event in log) in ({1} if key == "G-1" else {0, 1})
            assert (await client.get_tenant(info.tenant)).cost > 0


@pytest.mark.timeout(300)
async def test_killed_at_any_stage_each_ticket_is_still_resolved_once(programs, tmp_path):
    folders = {stage: tmp_path / str(number) for number, stage in enumerate(STAGES)}

    await asyncio.gather(*(killed_at(programs, stage, folder) for stage, folder in folders.items()))

    for folder in folders.values():
        await check(folder)
