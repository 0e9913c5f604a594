"""Typed output, from the model's answer to the reply, the feed and the client."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from tests.support.desk import refusal, seen
from tests.support.model_server import APIS, ModelServer
from turnstream import Agent, Client, ConfigError, Defer, RunControls, RunFailed, tool
from turnstream.agents.tools import callers_output
from turnstream.testing import Call, Hold, ModelError, ScriptedModel


class Decision(BaseModel):
    refund: bool
    amount: int = Field(0, alias="amountCents")

    @field_validator("amount")
    @classmethod
    def _is_round(cls, amount):
        if amount % 5:
            raise ValueError("give a multiple of 5")
        return amount


class Other(BaseModel):
    why: str


SCHEMA = {"type": "object", "properties": {"refund": {"type": "boolean"}}, "required": ["refund"]}
YES = Call("final_result", refund=True)


@pytest.mark.parametrize("api", APIS)
async def test_output_needs_no_further_call_and_later_runs_are_plain(desk, api):
    async with ModelServer() as server:
        call = {"id": "c1", "name": "final_result", "args": {"refund": True}}
        server.script({"text": "Yes!"}, {"tool_calls": [call]}, {"text": "Plain."})
        session = await desk.start(model=server.config(api))

        assert (await session.run(outputSchema=SCHEMA))["output"] == {"refund": True}
        plain = await session.run()
    assert (plain["text"], "output" in plain, server.rejected) == ("Plain.", False, [])
    assert ["tools" in request for request in server.requests] == [True, True, False]
    assert (await session.logged("input_finished"))["output"] == {"refund": True}


@pytest.mark.parametrize(
    ("kind", "answer", "output"),
    [
        (Decision, YES, {"refund": True, "amountCents": 0}),
        (Decision, '```json\n{"refund": false, "amountCents": "5"}\n```', {"refund": False, "amountCents": 5}),
        (Decision | Other, Call("final_result", why="No."), {"why": "No."}),
        (list[Other], Call("final_result", result=[{"why": "No."}]), [{"why": "No."}]),
        (list[int], "[]", []),
        (str, "42", "42"),
        (bool, '{"result": false}', False),
        (Literal["yes", "no"], "no", "no"),
    ],
)
async def test_any_type_is_given_by_the_tool_or_as_text(desk, kind, answer, output):
    session = await desk.start(answer, output_type=kind)

    assert (await session.run())["output"] == output
    assert len(desk.model.requests) == 1


async def test_what_is_not_valid_goes_back_three_times_and_retry_keeps_the_schema(desk):
    session = await desk.start("Sure.", Call("final_result"), '{"refund": 3}', Call("final_result", refund="x"), YES)

    failed = await session.run(outputSchema=SCHEMA)
    assert (failed["errorCode"], len(desk.model.requests)) == ("model_error", 4)
    assert "'x' is not of type 'boolean'" in failed["errorMessage"]
    corrections = [seen(request)[-1] for request in desk.model.requests[1:]]
    assert "calling final_result" in corrections[0] and "required" in corrections[1] and "3 is not" in corrections[2]
    assert [one["role"] for one in (await session.get_messages())["messages"]].count("user") == 1

    assert (await session.retry(wait=True))["output"] == {"refund": True}


async def test_output_waits_for_the_other_calls_of_its_answer_and_survives_the_worker(desk):
    def job():
        return Defer()

    agent = Agent(name="default", model=ScriptedModel([YES, Call("job")]), tools=[job], output_schema=SCHEMA)
    async with desk.replica(agent):
        session = await desk.session()
        await session.prompt(message="Go.")
        wait = await session.logged("wait_started")
    await desk.serve(agent)
    await session.resolve(waitId=wait["waitId"], content="Paid.")

    assert (await session.logged("input_finished"))["output"] == {"refund": True}


async def test_output_beside_a_call_that_fails_is_asked_for_again(desk):
    @tool
    def pay():
        raise RuntimeError("No funds.")

    session = await desk.start(
        [Call("pay"), YES], Call("final_result", refund=False), tools=[pay], output_type=Decision
    )

    assert (await session.run())["output"]["refund"] is False


async def test_of_several_results_in_one_answer_the_first_valid_one_counts(desk):
    session = await desk.start([Call("final_result"), YES, Call("final_result", refund=False)], output_schema=SCHEMA)

    assert (await session.run())["output"] == {"refund": True}


async def test_a_steer_is_answered_with_new_output(desk):
    hold = Hold()
    session = await desk.start([hold, YES], Call("final_result", refund=False), output_schema=SCHEMA)
    await session.prompt(message="Go.")
    await hold.reached()
    await session.steer(message="It was fraud.")
    hold.release()

    finished = await session.logged("input_finished")
    assert (finished["output"], len(finished["inputIds"])) == ({"refund": False}, 2)


async def test_a_childs_output_is_its_parents_result(desk):
    parent = ScriptedModel(Call("judge", task="Decide."), "Done.")
    await desk.serve(
        Agent(name="default", model=parent, subagents=["judge"]),
        Agent(name="judge", model=ScriptedModel(["Hmm.", YES]), output_schema=SCHEMA),
    )
    await (await desk.session()).run()

    assert seen(parent.requests[1])[-1] == '{"refund":true}'


async def test_the_client_gives_the_type_and_the_agents_validators_correct_the_model(desk):
    odd, even = (Call("final_result", refund=True, amountCents=amount) for amount in (7, 10))
    started = await desk.start(odd, even, YES, Call("final_result", result=[1]), output_type=Decision)
    session = await Client(desk.nc, desk.namespace).open_session(started.id)

    assert (await session.run("Go.", output_type=Decision)).output == Decision(refund=True, amountCents=10)
    assert "multiple of 5" in seen(desk.model.requests[1])[-1]
    assert (await session.run("Go.", controls=RunControls(output_schema=SCHEMA))).output == {"refund": True}
    assert (await session.run("Go.", agent=Agent(name="guest", output_type=set[int]))).output == {1}
    assert (await session.run("Go.", agent=Agent(name="guest"))).output is None


async def test_output_that_only_the_callers_validators_refuse_is_a_failure_with_a_remedy(desk):
    started = await desk.start(Call("final_result", refund=True, amountCents=7), ModelError("final", "No."))
    session = await Client(desk.nc, desk.namespace).open_session(started.id)

    with pytest.raises(RunFailed, match="Give the agent the same output_type"):
        await session.run("Go.", output_type=Decision)


async def test_a_schema_that_cannot_be_used_is_refused(desk):
    session = await desk.start()

    assert "not valid JSON Schema" in await refusal(session.run(outputSchema={"type": "thing"}))
    assert "leads nowhere" in await refusal(session.run(outputSchema={"items": {"$ref": "#/$defs/lost"}}))
    assert "too_large" in await refusal(session.run(outputSchema={"description": "x" * 128_000}))
    assert "one run" in await refusal(session.run(outputSchema=SCHEMA, streamingBehavior="steer"))
    for wrong in ({"output_type": SCHEMA}, {"output_type": Hold}, {"output_schema": {"type": 3}}):
        with pytest.raises(ConfigError, match=next(iter(wrong))):
            Agent(name="default", **wrong)


BRANCHING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


@pytest.mark.slow
@pytest.mark.parametrize("endless", [{"pattern": "^(a+)+$"}, {"$ref": "#/$defs/0"}])
async def test_a_runs_schema_that_takes_for_ever_to_check_is_cut_short(desk, monkeypatch, endless):
    monkeypatch.setattr(callers_output, "CHECK_S", 1.5)
    session = await desk.start(Call("final_result", code="a" * 60 + "!"), Call("final_result", id="b"), '{"id": "7"}')
    schema = {"properties": {"code": endless, "id": {"pattern": r"^\d$"}}, "$defs": BRANCHING}

    assert (await session.run(outputSchema=schema))["output"] == {"id": "7"}
    too_slow, no_match = (event["errorMessage"] for event in await session.events("output_refused"))
    assert "takes over 1.5 s" in too_slow and "does not match" in no_match


@pytest.mark.slow
async def test_a_schema_that_is_itself_too_slow_to_check_is_refused(desk, monkeypatch):
    monkeypatch.setattr(callers_output, "CHECK_S", 0.1)
    session = await desk.start()

    assert "Simplify it" in await refusal(session.run(outputSchema={"allOf": [{}] * 30_000}))
