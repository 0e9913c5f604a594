import asyncio

import pytest

from tests.support.desk import refusal, seen
from turnstream import Agent, Compaction, Retry
from turnstream.protocol.messages import Usage
from turnstream.testing import Hold, ModelError, ScriptedModel

FULL = ["Full.", Usage(input=120_000, total_tokens=120_000)]
OVERFLOW = ModelError("overflow", "The prompt is too long.")
SUMMARY = "Summary of the conversation so far:\nNotes."


def agent_with(writer, *answers):
    compaction = Compaction(model=writer, keep_recent_tokens=3)
    model = ScriptedModel(*answers, then="Done.")
    return Agent(name="default", model=model, compaction=compaction, retry=Retry(base_delay_ms=1))


async def two_runs(desk, writer, *later_answers, first="One."):
    """A session in which a compaction would replace the first run."""
    agent = agent_with(writer, "A.", "B.", *later_answers)
    await desk.serve(agent)
    session = await desk.session()
    await session.run(first)
    await session.run("Two, at length.")
    return session, agent.model


async def test_a_manual_compaction_changes_what_the_model_sees_and_never_the_log(desk):
    writer = ScriptedModel(["Notes.", Usage(total_tokens=1_000)])
    session, model = await two_runs(desk, writer)
    log, spent = await session.events(), (await session.get_state())["usage"]["totalTokens"]

    result = await session.compact(customInstructions="Keep the names.", wait=True)
    assert (result["summary"], result["firstKeptSeq"]) == ("Notes.", (await session.logged("message_end", 3))["seq"])
    [asked] = seen(writer.requests[0])
    assert ("User: One." in asked, "Keep the names." in asked, "Two" in asked) == (True, True, False)
    assert (await session.get_state())["usage"]["totalTokens"] == spent + 1_000
    assert (await session.events())[: len(log)] == log
    assert await session.texts() == ["One.", "A.", "Two, at length.", "B.", "Notes."]

    await (await desk.fork(session)).run("Three.")
    assert seen(model.requests[-1]) == [SUMMARY, "Two, at length.", "B.", "Three."]


async def test_with_nothing_to_compact_it_fails_visibly_and_calls_no_model(desk):
    session = await desk.start()

    assert await refusal(session.compact(wait=True)) == (
        "failed: There is nothing to compact: all of the conversation is recent."
    )
    assert not desk.model.requests


async def test_after_an_overflow_the_interrupted_turn_is_tried_again(desk):
    session, model = await two_runs(desk, ScriptedModel("Notes."), OVERFLOW)

    assert (await session.run("Three, at length."))["text"] == "Done."
    assert seen(model.requests[-1]) == [SUMMARY, "Three, at length."]


@pytest.mark.parametrize("true_window", [1_000, 128_000])
async def test_long_history_is_summarised_in_parts_that_fit_even_if_the_window_is_set_too_large(desk, true_window):
    taken = []

    def write(request):
        [text] = seen(request)
        if len(text) > 4_000:
            return OVERFLOW
        taken.append(text)
        return f"Notes {len(taken)}."

    session, _ = await two_runs(
        desk, ScriptedModel(then=write, context_window=true_window), first=f"start {'word ' * 2_000}end"
    )

    assert (await session.compact(wait=True))["summary"] == f"Notes {len(taken)}."
    assert ("start" in taken[0], "Notes 1." in taken[1], "end" in taken[-1]) == (True, True, True)


@pytest.mark.parametrize("answer", [" ", ["Half", ModelError("final", "No credit.")]])
async def test_a_summary_that_is_not_whole_is_not_used(desk, answer):
    session, model = await two_runs(desk, ScriptedModel(answer))

    assert (await refusal(session.compact(wait=True))).startswith("failed")
    await session.run()
    assert seen(model.requests[-1])[0] == "One."


async def test_a_transient_failure_is_retried_with_its_three_events(desk):
    session, _ = await two_runs(desk, ScriptedModel(ModelError("transient", "Overloaded."), "Notes."))
    await session.compact(wait=True)

    assert [event["type"] for event in (await session.events())[-4:]] == [
        "summarization_retry_scheduled",
        "summarization_retry_attempt_start",
        "summarization_retry_finished",
        "compaction_end",
    ]


@pytest.mark.parametrize("aborted", [False, True])
async def test_input_during_a_compaction_is_kept_whether_or_not_that_is_aborted(desk, aborted):
    hold = Hold()
    session, model = await two_runs(desk, ScriptedModel([hold, "Notes."]))
    await session.compact()
    await hold.reached()
    await session.prompt(message="Three.")
    await session.steer(message="Briefly.")
    assert (await session.get_state())["status"] == "compacting"
    await session.abort(wait=True) if aborted else hold.release()

    await session.logged("agent_settled", 3)
    assert (await session.logged("compaction_end"))["aborted"] == aborted
    first, *_, prompt, steer = seen(model.requests[-1])
    assert (first, prompt, steer) == ("One." if aborted else SUMMARY, "Three.", "Briefly.")


async def test_an_aborted_compaction_does_not_hold_up_the_next(desk):
    hold = Hold()
    session, _ = await two_runs(desk, ScriptedModel([hold, "Stale."], "Notes."))
    waiter = asyncio.create_task(refusal(session.compact(wait=True)))
    await hold.reached()
    await session.abort()

    assert await waiter == "failed: Aborted."
    assert (await session.compact(wait=True))["summary"] == "Notes."


async def test_with_the_service_stopped_only_a_session_that_needs_it_waits(desk):
    hold = Hold()
    agent = agent_with(ScriptedModel(hold, "Notes."), "A.", FULL)
    await desk.serve(agent, only=["api", "turns"])
    full, other = await desk.session(), await desk.session()
    await full.run("One.")
    async with desk.replica(agent, only=["compaction"]):
        await full.prompt(message="Two, at length.")
        await hold.reached()
    waiter = asyncio.create_task(full.run("Three.", streamingBehavior="followUp"))

    assert (await other.run())["outcome"] == "completed"
    assert (await full.get_state())["status"] == "compacting"
    await desk.serve(agent, only=["compaction"])
    assert (await waiter)["outcome"] == "completed"
    assert seen(agent.model.requests[-1])[0] == SUMMARY


async def test_a_rewind_may_summarise_the_branch_that_it_leaves(desk):
    writer = ScriptedModel(ModelError("final", "No credit."), "Notes.")
    session, model = await two_runs(desk, writer)
    point = (await session.logged("agent_settled"))["seq"]
    assert await refusal(session.rewind(seq=point, summarize=True, wait=True)) == "failed: No credit."

    await session.rewind(seq=point, summarize=True, wait=True)
    assert await session.texts() == ["One.", "A.", "Notes."]
    assert ("Two" in seen(writer.requests[1])[0], "One." in seen(writer.requests[1])[0]) == (True, False)
    await session.run("Three.")
    assert seen(model.requests[-1])[2].endswith("left:\nNotes.")
