"""A check of an agent's own schema that would take for ever costs only its own call."""

import pytest

from turnstream import RemoteTool, tool
from turnstream.agents.tools import callers_output, schemas
from turnstream.agents.tools.quick_checks import TooSlow, quickly
from turnstream.agents.tools.schemas import Schema
from turnstream.testing import Call

ENDLESS = "a" * 60 + "!"
CODE = {"type": "object", "properties": {"code": {"pattern": "^(a+)+$"}}}
BRANCHING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a+)+$"}, ENDLESS),
        ({"pattern": "(?x)^(a+) +$"}, ENDLESS),
        ({"pattern": "a*a*a*a*a*a*a*a*b"}, ENDLESS),
        ({"pattern": "a?" * 60 + "a" * 60}, ENDLESS),
        ({"pattern": " +$"}, " " * 1_000_000 + "!"),
        ({"patternProperties": {"^(a|a)*$": {}}}, {ENDLESS: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {"^(a+)+$": {}}}, {ENDLESS: 1}),
        ({"$schema": "https://json-schema.org/draft/2020-12/schema", "pattern": "^(a+)+$"}, ENDLESS),
        ({"$ref": "#/$defs/0"}, 1),
        ({"uniqueItems": True}, [{"n": n} for n in range(100_000)]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_slow_check_leaves_the_event_loop(schema, value):
    whole = Schema({"type": "object", "properties": {"v": schema}, "$defs": BRANCHING}, known_sound=True)

    with pytest.raises(TooSlow), quickly():
        whole.problems({"v": value})


@pytest.mark.parametrize(("pattern", "good"), [(r"\S", "task " * 20_000), (r"^[A-Z]{2}-\d+$", "AB-17")], ids=len)
async def test_an_ordinary_check_needs_no_process(monkeypatch, pattern, good):
    monkeypatch.setattr(schemas, "checkers", None)
    monkeypatch.setattr("turnstream.agents.tools.quick_checks.QUICK_S", 60)
    schema = Schema({"type": "object", "properties": {"v": {"pattern": pattern}}})

    assert [len(await schema.check({"v": value})) for value in (good, " ")] == [0, 1]


@pytest.mark.slow
async def test_arguments_that_take_for_ever_to_check_fail_their_call_before_any_approval(desk, monkeypatch):
    monkeypatch.setattr(schemas, "CHECK_S", 1)
    tools = [
        RemoteTool("remote", description="", schema=CODE, approval=True),
        tool(lambda code: "Found.", name="local", schema=CODE),
    ]
    calls = [Call("remote", code=ENDLESS), Call("remote", code="b"), Call("local", code="aa")]
    session = await desk.start(calls, "Done.", tools=tools)

    assert (await session.run())["text"] == "Done."
    too_slow, no_match, found = (message.text for message in desk.model.requests[1].messages[-3:])
    assert "takes over 1 s" in too_slow and "does not match" in no_match and found == "Found."


@pytest.mark.slow
async def test_output_that_takes_for_ever_to_check_goes_back_to_the_model(desk, monkeypatch):
    monkeypatch.setattr(callers_output, "CHECK_S", 1)
    session = await desk.start(Call("final_result", code=ENDLESS), Call("final_result", code="aa"), output_schema=CODE)

    assert (await session.run())["output"] == {"code": "aa"}
    assert "takes over 1 s" in (await session.logged("output_refused"))["errorMessage"]
