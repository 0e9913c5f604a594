"""Nothing of an answer is published or stored until `post_answer` has passed it."""

import asyncio
import logging
import sys

import pytest

import turnstream
from tests.support.cards import CARD, has_card, stored
from tests.support.desk import seen
from tests.telemetry.test_spans import exported
from turnstream import Agent, Block, Hooks, ToolReply, tool
from turnstream.messages import Citation, TextContent, ThinkingContent, Usage
from turnstream.providers import LocalModel
from turnstream.testing import Call, Hold, ModelError, ScriptedModel, Stop, Think

__all__ = ["exported"]

USED = Usage(input=7, output=3, total_tokens=10)


def no_cards(ctx, message):
    return Block("No cards.") if has_card(message) else None


def masked(ctx, message):
    return message.text.replace(CARD, "[card]")


def look(card: str = "") -> str:
    return "Looked."


@pytest.mark.parametrize(
    "answer",
    [
        [CARD],
        [Think(CARD), "Fine."],
        [CARD, Call("look")],
        [Call("look", card=CARD)],
        [TextContent(text="Fine.", citations=[Citation(text=CARD)])],
        [TextContent(text=CARD, commentary=True), "Fine."],
        [CARD, Stop("refused")],
    ],
    ids=["text", "thinking", "beside a call", "arguments", "citation", "commentary", "refusal"],
)
async def test_a_blocked_answer_is_nowhere_and_its_usage_counts(desk, answer, exported, caplog):
    caplog.set_level(logging.DEBUG, "turnstream")
    session = await desk.start([*answer, USED], tools=[look], hooks=Hooks(post_answer=no_cards), record_requests=True)
    heard = await desk.listen("live.>")

    finished = await session.run()

    assert (finished["outcome"], finished["errorCode"], finished["errorMessage"]) == ("failed", "blocked", "No cards.")
    assert finished["usage"]["totalTokens"] == (await session.get_state())["usage"]["totalTokens"] == 10
    assert (await session.run())["text"] == "Done."
    spans = [span.to_json() for span in exported()]
    assert spans and "message_end" in repr(heard)
    assert not has_card([heard, spans, caplog.text, desk.model.requests[-1].messages])
    assert not has_card(await stored(desk.nc, desk.namespace))


@pytest.mark.parametrize(
    "hook", [lambda ctx, m: int(f"x{m.text}"), lambda ctx, m: Block(f"Not: {m.text}"), lambda ctx, m: m]
)
async def test_a_hook_that_fails_or_quotes_the_answer_gives_nothing_away(desk, hook, caplog):
    session = await desk.start(CARD, hooks=Hooks(post_answer=hook))

    assert (await session.run())["errorCode"] == "blocked"
    assert not has_card(caplog.text) and not has_card(await stored(desk.nc, desk.namespace))


@pytest.mark.parametrize("ending", ["abort", "shutdown", "failure"])
async def test_an_answer_that_is_never_whole_is_never_seen(desk, ending):
    model = ScriptedModel([CARD, hold := Hold(), ModelError("final", "Broke.")], then="Done.")
    agent = Agent(name="default", model=model, hooks=Hooks(post_answer=lambda ctx, message: None))
    await desk.serve(only=["api", "fanout"])
    heard = await desk.listen("live.>")
    async with desk.replica(agent, only=["turns"]):
        await (session := await desk.session()).prompt(message="Go.")
        await hold.reached()
        assert not has_card(await session.get_state())
        if ending != "shutdown":
            await session.abort() if ending == "abort" else hold.release()
            await session.logged("agent_settled")
    await desk.serve(agent, only=["turns"])
    await session.logged("agent_settled")

    assert heard and not has_card(heard) and not has_card(await stored(desk.nc, desk.namespace))


@pytest.mark.parametrize("ending", ["abort", "shutdown"])
async def test_an_answer_that_the_hook_is_still_judging_is_never_seen(desk, ending):
    judging = asyncio.Event()

    async def slow(ctx, message):
        if CARD in message.text:
            judging.set()
            await asyncio.Event().wait()

    agent = Agent(name="default", model=ScriptedModel([CARD, USED], then="Done."), hooks=Hooks(post_answer=slow))
    await desk.serve(only=["api", "fanout"])
    async with desk.replica(agent, only=["turns"]):
        await (session := await desk.session()).prompt(message="Go.")
        await judging.wait()
        assert not has_card(await session.get_state())
        if ending == "abort":
            await session.abort(wait=True)
    await desk.serve(agent, only=["turns"])
    await session.logged("agent_settled")

    assert (await session.get_state())["usage"]["totalTokens"] >= 10
    assert not has_card(await stored(desk.nc, desk.namespace))


async def test_it_holds_whichever_model_or_agent_answers(desk):
    leaky, hooks = ScriptedModel(then=CARD, id="leaky"), Hooks(post_answer=masked)
    down = ScriptedModel(then=ModelError("transient", "Down."))
    await desk.serve(Agent(name="default", model=down, fallback=["leaky"], hooks=hooks), models={"leaky": leaky})
    await desk.serve(Agent(name="guest", model=leaky), only=["turns"])
    session, heard = await desk.session(), await desk.listen("live.>")

    answers = [await session.run(), await session.run(agent="guest")]
    await session.set_model(model="leaky")
    answers.append(await session.run())

    assert [answer["text"] for answer in answers] == ["[card]"] * 3
    assert not has_card(heard) and not has_card(await stored(desk.nc, desk.namespace))


async def test_a_guests_answer_is_blocked_while_no_worker_of_its_host_can_judge_it(desk):
    await desk.serve(Agent(name="guest", model=ScriptedModel(CARD)))
    async with desk.replica(Agent(name="default", hooks=Hooks(post_answer=masked)), only=["turns"]):
        session = await desk.session()

    finished = await session.run(agent="guest")

    assert finished["errorCode"] == "blocked" and "No worker of the agent 'default'" in finished["errorMessage"]


async def test_a_parent_hears_only_that_its_childs_answer_was_blocked(desk):
    model = ScriptedModel(Call("clerk", task="Look."), "Done.")
    clerk = Agent(name="clerk", model=ScriptedModel(CARD), hooks=Hooks(post_answer=no_cards))
    await desk.serve(Agent(name="default", model=model, subagents=["clerk"]), clerk)
    await (await desk.session()).run()

    assert seen(model.requests[-1])[-1].endswith("It failed: No cards.")
    assert not has_card(await stored(desk.nc, desk.namespace))


@pytest.mark.parametrize(("thought", "is_kept"), [("I should look.", True), (f"It is {CARD}.", False)])
async def test_new_text_leaves_signed_thinking_and_calls_as_they_are_unless_the_thinking_repeats_the_old(
    desk, thought, is_kept
):
    thinking, sent = ThinkingContent(thinking=thought, thinking_signature="signed"), []

    class Thinker(LocalModel):
        async def answer(self, request, draft):
            sent.append(list(request.messages))
            if len(sent) == 1:
                await draft.add(thinking)
                await draft.add(TextContent(text=f"Yours is {CARD}.", citations=[Citation(text=CARD)]))
                await draft.call("look", {}, id="c")
            else:
                await draft.say("Done.")

    session = await desk.start(model=Thinker(id="thinker"), tools=[look], hooks=Hooks(post_answer=masked))
    await session.run()

    *thoughts, text, call = sent[1][1].content
    assert (thoughts, text, call.name) == ([thinking] * is_kept, TextContent(text="Yours is [card]."), "look")
    assert not has_card(await stored(desk.nc, desk.namespace))


@pytest.mark.parametrize(
    "answer",
    [[Call("final_result", card=CARD)], [f"It is {CARD}.", Call("final_result", card=CARD)], [f'{{"card": "{CARD}"}}']],
)
async def test_typed_output_is_shown_as_text(desk, answer):
    session = await desk.start(answer, hooks=Hooks(post_answer=masked))

    finished = await session.run(outputSchema={"type": "object", "properties": {"card": {"type": "string"}}})

    assert finished["output"] == {"card": "[card]"} and not has_card(await stored(desk.nc, desk.namespace))


async def test_words_in_place_of_typed_output_block_it(desk):
    session = await desk.start(Call("final_result", card=CARD), hooks=Hooks(post_answer=lambda ctx, message: "Sorry."))

    assert (await session.run(outputSchema={"type": "object"}))["errorCode"] == "blocked"
    assert not has_card(await stored(desk.nc, desk.namespace))


async def test_pre_tool_use_may_answer_a_call_in_the_tools_place(desk):
    @tool(approval=True)
    def refund() -> str:
        raise AssertionError

    hooks = Hooks(
        pre_tool_use=lambda ctx, call: ToolReply(content="Refunded before.", details={"cached": True}),
        post_tool_use=lambda ctx, call, reply: ToolReply(content=reply.text.upper(), details=reply.details),
    )
    session = await desk.start(Call("refund"), tools=[refund], hooks=hooks)
    await session.run()

    end = await session.logged("tool_execution_end")
    assert (end["isError"], end["result"]["details"]) == (False, {"cached": True})
    assert seen(desk.model.requests[-1])[-1] == "REFUNDED BEFORE."


async def test_it_holds_for_a_guest_that_is_given_by_value(desk, nats_url):
    await desk.serve(Agent(name="default", model=ScriptedModel(CARD), hooks=Hooks(post_answer=masked)))
    async with turnstream.connect(nats_url, namespace=desk.namespace) as client:
        session = await client.create_session()

        assert (await session.run("Go.", agent=Agent(name="visitor"))).text == "[card]"


DIES_WHILE_JUDGING = f"""
import asyncio, os, sys
import turnstream
from turnstream.testing import ScriptedModel

hooks = turnstream.Hooks(post_answer=lambda ctx, message: os._exit(7))
agent = turnstream.Agent(name="default", model=ScriptedModel("{CARD}"), hooks=hooks)

async def main():
    async with turnstream.serve([agent], nats=sys.argv[1], namespace=sys.argv[2], only=["turns"]):
        await asyncio.sleep(60)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_worker_that_dies_with_an_answer_in_hand_leaves_nothing_of_it(desk, nats_url):
    agent = Agent(name="default", model=ScriptedModel(CARD), hooks=Hooks(post_answer=no_cards))
    await desk.serve(agent, only=["api", "fanout"])
    session, heard = await desk.session(), await desk.listen("live.>")
    await session.prompt(message="Go.")
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", DIES_WHILE_JUDGING, nats_url, desk.namespace)
    assert await worker.wait() == 7

    await desk.serve(agent, only=["turns"])

    assert (await session.logged("input_finished"))["errorCode"] == "blocked" and await session.events("run_resumed")
    assert not has_card(heard) and not has_card(await stored(desk.nc, desk.namespace))
