"""The analyst is killed at each stage in turn, and started again."""

import json

import msgspec
import pytest

import turnstream

pytestmark = pytest.mark.slow

STAGES = [
    "is remembered",
    "report for ada",
    "A sub-agent begins",
    "controller is asked",
    "is redacted",
    "controller approves",
    "March is closed",
]
CORRECTIONS = {"travel": 45}


@pytest.mark.timeout(300)
async def test_killed_at_each_stage_the_month_is_still_closed_once(programs, tmp_path):
    play = ("-u", "analyst/play.py", tmp_path / "data")
    for stage in STAGES:
        process = await programs.start(*play)
        while stage not in (line := await programs.next_line(process)):
            assert line, f"It ended before: {stage}"
        await programs.kill(process)

    output = await programs.run(*play)

    assert "ada: You spent 6545 euros." in output
    assert "bob: You spent 6545 dollars." in output
    assert f"March is closed. Corrections: {CORRECTIONS}" in output
    assert "6 of 7 answers stay the same" in output
    assert "Instead of calling close_month, it says: Shall I close March now?" in output
    async with turnstream.serve([], data=tmp_path / "data") as client:
        infos = [info async for info in client.sessions()]
        chats = {info.key: await client.open_session(info.session_id) for info in infos if info.key}
        children = [await client.open_session(info.session_id) for info in infos if not info.key]
        assert sorted(chats) == ["ada-hello", "ada-march", "bob-march"]
        assert len(children) == 3

        log = await chats["ada-march"].events()
        assert [event.outcome for event in log if event.type == "input_finished"] == ["completed", "completed"]
        [booked] = [event for event in log if event.type == "tool_execution_end" and event.tool_name == "book"]
        [asked] = [event for event in log if event.type == "approval_requested"]
        assert asked.args["corrections"] == CORRECTIONS
        memory = await client.open_memory("ada")
        assert (await memory.files.read("/closed/March.md")).decode() == booked.result.text

        for session in [chats["ada-march"], *children]:
            stored = json.dumps(msgspec.to_builtins(await session.events()))
            stored += (await session.files.read("/uploads/march.csv")).decode()
            assert "Paid with [card]" in stored and "4111 1111" not in stored
            assert "clinic for [redacted]" in stored and "Jane Roe" not in stored
