"""What a rehearsal finds, and what it leaves alone."""

import asyncio
import socket
import sys
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from tests.rehearsal.shop import A_DOLLAR, PRICE, asking, decided, exported, lookup, new_agent, refund
from tests.support.pages import snippets
from tests.support.waiting import until
from turnstream import ConfigError, Hooks, McpServer, RemoteTool, Retry, ToolContext, rehearse, tool
from turnstream.rehearsal import running
from turnstream.rehearsal.calling import MAX_FAILURES_IN_A_ROW
from turnstream.testing import Call, ModelError, ScriptedModel, Stop


@pytest.fixture
async def session(office):
    return await office.open(refund, lookup, workspace=False, tenant="acme")


async def chatted(session, times):
    for number in range(times):
        await session.run(f"Question {number}")
    return session


def counts(report):
    return report.answers, report.same, len(report.changed), report.skipped


@pytest.mark.parametrize(
    ("new", "kind"),
    [
        ([Call("lookup", order=2), "Wait.", Call("lookup", order=1, history=False), Call("lookup", order=1.0)], None),
        ([Call("lookup", order=1), Call("lookup", order=2)], "tool"),
        ([Call("lookup", order=1), Call("lookup", order=2), Call("lookup", order=2)], "arguments"),
        ([Call("lookup", order=True), Call("lookup", order=1), Call("lookup", order=2)], "arguments"),
        ("I would rather not.", "tool"),
    ],
)
async def test_calls_are_compared_as_json_values_with_defaults_in_any_order(office, session, new, kind):
    await office.results(session, Call("lookup", order=1), Call("lookup", order=1), Call("lookup", order=2))
    first, _ = [one for one in await office.events(session, "message_end") if one["message"]["role"] == "assistant"]

    report = await rehearse(new_agent(new, "Other words."), session)

    assert [(one.session_id, one.seq, one.kind) for one in report.changed] == [(session.id, first["seq"], kind)] * bool(
        kind
    )
    assert (report.answers, report.skipped, report.ok) == (2, 0, not kind)


async def test_the_same_call_is_a_change_if_its_tool_would_now_refuse_it(office, session):
    await office.results(session, Call("lookup", order=1))
    await office.results(session, Call("lookup", order="never valid"))
    script = [Call("lookup", order=1), "Done.", Call("lookup", order="never valid")]
    stricter = RemoteTool("lookup", description="Find.", schema={"type": "object", "required": ["shop"]})

    reports = [await rehearse(new_agent(*script, tools=tools), session) for tools in ([stricter], [])]

    assert [[one.kind for one in report.changed] for report in reports] == [["arguments"], ["tool"]]
    assert "shop" in reports[0].changed[0].after.calls[0].problem


async def test_what_approvers_decided_is_set_against_the_new_calls(office, session):
    call = Call("refund", order=7, amount=900)
    denied = await decided(office, call, allow=False, reason="Too much.")
    edited = await decided(office, call, allow=True, args={"order": 7, "amount": 9})
    approved = await decided(office, call, allow=True)

    def always(answer):
        return new_agent(then=lambda request: answer if len(request.messages) == 1 else "Done.")

    unchanged = await rehearse(always(call), [denied, edited, approved])
    careful = await rehearse(always(Call("refund", order=7, amount=9)), [denied, edited, approved])

    assert counts(unchanged) == (6, 6, 0, 0)
    assert {one.session_id: (one.call.verdict, one.call.reason, one.call.corrected) for one in unchanged.repeated} == {
        denied.id: ("denied", "Too much.", None),
        edited.id: ("edited", None, {"order": 7, "amount": 9}),
    }
    assert careful.repeated == []
    assert {one.session_id: (one.verdict, one.drops_approved) for one in careful.changed} == {
        denied.id: ("denied", False),
        edited.id: ("edited", False),
        approved.id: ("approved", True),
    }


async def test_the_latest_ratings_of_an_input_are_the_verdict_on_its_answers(office, session):
    await chatted(session, 3)
    first, second, _ = [one["inputIds"][0] for one in await office.events(session, "input_finished")]
    for input_id, score in ((first, -1), (second, -0.5), (first, 1)):
        await session.rate(input_id, score, actor="ann")

    report = await rehearse(new_agent(then=Call("lookup", order=1)), session)

    assert [one.verdict for one in report.changed] == ["liked", "disliked", None]


async def test_a_durable_tool_gets_the_verdict_on_its_calls_and_is_needed_while_they_wait(office):
    @tool(durable=True)
    async def settle(ctx: ToolContext) -> str:
        """Settle a claim."""
        return (await ctx.call("refund", order=7)).text

    waiting = await office.open(settle, refund, workspace=False)
    denied = await decided(office, Call("settle"), allow=False)
    await asking(office, waiting, Call("settle"))

    kept = await rehearse(new_agent(Call("settle"), tools=[settle, refund]), denied)
    gone = await rehearse(new_agent(), waiting)

    assert [(one.call.name, one.call.verdict) for one in kept.repeated] == [("settle", "denied")]
    assert [(one.tool, one.reason.split(".")[0]) for one in gone.broken] == [
        ("refund", "Its caller settle could not go on")
    ]


async def test_defaults_are_filled_in_at_any_depth(office):
    class Line(BaseModel):
        count: int = 1
        parts: list["Line"] | None = None

    async def order(lines: dict[str, Line]) -> str:
        """Place an order."""
        return "Placed."

    session = await office.open(order, workspace=False)
    await office.results(session, Call("order", lines={"a": {"parts": [{}]}}))
    calls = [Call("order", lines={"a": {"count": 1, "parts": [{"count": count}]}}) for count in (1, 2)]

    assert [(await rehearse(new_agent(call, tools=[order]), session)).same for call in calls] == [2, 1]


async def test_a_function_that_fails_for_one_session_skips_only_that(office, session):
    known = await office.client.create_session(metadata={"plan": "gold"})
    agent = new_agent(instructions=lambda ctx: ctx.metadata["plan"])

    report = await rehearse(agent, [await chatted(session, 1), await chatted(known, 1)])

    assert (counts(report), report.skips[0].session) == ((2, 1, 0, 1), session.id)
    assert "instructions function" in report.skips[0].cause


async def test_a_callers_tools_reach_no_model_without_the_hook_that_checks_them(office):
    session = await office.open(workspace=False, client_tools=True)
    tools = [{"name": "locate", "description": "Where the user is.", "schema": {}}]
    await office.client.request("prompt", {"message": "Go.", "tools": tools, "wait": True}, session.id)
    agents = [new_agent(client_tools=True, hooks=hooks) for hooks in ([], Hooks(user_prompt_submit=lambda *_: None))]

    assert [(await rehearse(agent, session)).skipped for agent in agents] == [0, 1]
    assert (agents[0].model.requests[0].tools[-1].name, agents[1].model.requests) == ("locate", [])


async def test_an_mcp_server_that_is_down_is_a_skip_and_a_user_who_never_signed_in_is_not(session):
    down = McpServer(name="crm", command=sys.executable, args=["-c", "pass"])
    await chatted(session, 1)

    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"
        personal = McpServer(name="mail", url=url, headers=lambda ctx: None)
        reports = [await rehearse(new_agent(capabilities=[server]), session) for server in (down, personal)]

    assert list(map(counts, reports)) == [(1, 0, 0, 1), (1, 1, 0, 0)]
    assert "crm is unavailable" in reports[0].skips[0].cause


async def test_the_new_agent_chooses_the_version(session):
    agent = new_agent(version=lambda ctx: "v2", instructions=lambda ctx: f"Be {ctx.version}.")

    await rehearse(agent, await chatted(session, 1))

    assert [request.system for request in agent.model.requests] == ["Be v2."]


async def test_the_manuals_regression_test_passes_until_a_decision_changes(session, tmp_path, monkeypatch):
    (tmp_path / "tests/sessions").mkdir(parents=True)
    await exported(await chatted(session, 1), tmp_path / "tests/sessions/refund.jsonl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(agent=new_agent("Yes.", Call("lookup", order=1))))
    exec(snippets("docs/changing.md", "python")[0], page := {})

    await asyncio.to_thread(page["test_the_agent_decides_as_it_did"])
    with pytest.raises(AssertionError):
        await asyncio.to_thread(page["test_the_agent_decides_as_it_did"])


async def test_typed_output_is_compared_as_data(office):
    class Ticket(BaseModel):
        team: str
        urgent: bool = False

    session = await office.open(workspace=False, output_type=Ticket)
    office.model.add(*[Call("final_result", team="billing")] * 4)
    await chatted(session, 4)
    script = [
        Call("final_result", team="billing", urgent=False),
        '{"team": "billing"}',
        Call("final_result", team="it"),
    ]

    report = await rehearse(new_agent(*script, Call("final_result"), output_type=Ticket), session)

    assert (counts(report), [one.kind for one in report.changed]) == ((4, 2, 2, 0), ["output", "output"])
    assert report.changed[0].after.output == {"team": "it", "urgent": False}
    assert "team" in report.changed[1].after.problem


async def test_a_judge_compares_only_texts_that_differ_and_an_unclear_verdict_is_a_skip(session):
    judge = ScriptedModel("Same.", "**DIFFERENT**: it refuses.", "Hard to say.")
    agent = new_agent("Done.", "Finished.", "No.", "Hm.", ["Do", Stop("length")])

    report = await rehearse(agent, await chatted(session, 5), judge=judge)

    assert counts(report) == (5, 2, 2, 1)
    assert [(one.kind, one.judge_says) for one in report.changed] == [("text", "it refuses."), ("text", None)]
    assert judge.requests[1].messages[0].text == '{"request":"Question 2","oldAnswer":"Done.","newAnswer":"No."}'


async def test_a_judge_compares_the_text_beside_calls_and_its_failure_hides_no_denied_call(office, session):
    call = Call("refund", order=7)
    denied = await decided(office, call, allow=False)
    judges = ScriptedModel("DIFFERENT: it promises a voucher."), ScriptedModel("Hard to say.")

    changed, unclear = [await rehearse(new_agent(["You get a voucher too.", call]), denied, judge=j) for j in judges]

    assert [(one.kind, one.judge_says) for one in changed.changed] == [("text", "it promises a voucher.")]
    assert (unclear.skipped, [one.call.verdict for one in unclear.repeated]) == (1, ["denied"])


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        ({"order": 1}, {"order": 1}, "same"),
        ({"order": 1}, {"order": 2}, "noise"),
        ({"order": 1, "note": "a"}, {"order": 1, "note": "b"}, "noise"),
        ({"order": 2}, {"order": 2}, "changed"),
        ({"order": 2, "note": "a"}, {"order": 2, "note": "b"}, "changed"),
    ],
)
async def test_asking_twice_tells_noise_from_change(office, session, first, second, found):
    await office.results(session, Call("lookup", order=1))

    report = await rehearse(new_agent(Call("lookup", **first), Call("lookup", **second)), session, twice=True)

    assert (len(report.noise), len(report.changed), report.answers) == (found == "noise", found == "changed", 2)


async def test_it_runs_no_tool_or_hook_and_writes_and_charges_nothing(office, session):
    await office.results(session, Call("lookup", order=1))
    ran = []

    async def spy(order: int) -> str:
        """Find an order."""
        ran.append(order)

    hooks = Hooks(**{name: lambda *args: ran.append(args) for name in ("user_prompt_submit", "pre_tool_use")})
    hooks = [hooks, Hooks(before_log=lambda *args: ran.append(args), post_answer=lambda *args: ran.append(args))]
    agent = new_agent([Call("lookup", order=1), A_DOLLAR], tools=[tool(spy, name="lookup")], hooks=hooks, price=PRICE)

    async def stored():
        commits = await office.client.request("get_commits", {}, session.id)
        return commits, (await office.client.get_tenant("acme")).usage.cost

    before = await stored()
    report = await rehearse(agent, session)

    assert (counts(report), ran, await stored()) == ((2, 2, 0, 0), [], before)
    assert report.cost == report.usage_after.cost == pytest.approx(1, abs=0.001)


async def test_the_new_model_is_asked_even_if_the_old_one_is_its_fallback(session):
    old = ScriptedModel(then="Done.")
    agent = new_agent(model=ScriptedModel(ModelError("final", "No such model."), id="new"), fallback=[old])

    report = await rehearse(agent, await chatted(session, 1))

    assert (counts(report), report.ok, old.requests) == ((1, 0, 0, 1), False, [])
    assert report.skips[0].cause == "The call to the model new failed. No such model."


async def test_a_rate_limit_is_waited_out_and_a_passing_failure_is_tried_again(session):
    limited = ModelError("transient", "Slow down.", status=429, retry_after_ms=20)
    agent = new_agent(limited, ModelError("transient", "Overloaded."), retry=Retry(base_delay_ms=1, max_retries=1))

    assert counts(await rehearse(agent, await chatted(session, 1))) == (1, 1, 0, 0)
    assert len(agent.model.requests) == 3


async def test_a_model_that_always_fails_is_not_asked_for_ever(session):
    agent = new_agent(then=ModelError("final", "Bad key."))

    report = await rehearse(agent, await chatted(session, MAX_FAILURES_IN_A_ROW + 2))

    assert [skip.count for skip in report.skips] == [len(agent.model.requests), 2] == [MAX_FAILURES_IN_A_ROW, 2]


async def test_the_limit_on_cost_holds_across_sessions_that_are_asked_at_once(office, session):
    sessions = [await chatted(await office.client.create_session(), 1) for _ in range(8)]

    async def slowly(request):
        await asyncio.sleep(0.01)
        return ["Done.", A_DOLLAR]

    report = await rehearse(new_agent(then=slowly, price=PRICE), sessions, max_cost=3)

    assert (counts(report), report.cost) == ((8, 3, 0, 5), 3)
    assert "limit on cost" in report.skips[0].cause
    with pytest.raises(ConfigError, match="has no price"):
        await rehearse(new_agent(), sessions, max_cost=3)


async def test_exports_need_no_server_and_a_bad_one_is_skipped_with_its_cause(session, tmp_path):
    good = (await exported(await chatted(session, 2), tmp_path / "good.jsonl")).read_bytes()
    (tmp_path / "saved on windows.jsonl").write_bytes(b"\xef\xbb\xbf" + good.replace(b"\n", b"\r\n"))
    (tmp_path / "edited.jsonl").write_bytes(good.replace(b"Question 1", b"Question 9"))
    (tmp_path / "empty.jsonl").touch()
    await session.delete()

    report = await rehearse(new_agent(), [tmp_path, tmp_path / "missing.jsonl", session])

    assert counts(report) == (6, 2, 0, 4)
    causes = " ".join(skip.cause for skip in report.skips)
    assert [part for part in ("was edited", "is empty", "No such file", "deleted") if part not in causes] == []


async def test_comparing_nothing_is_no_success(session, tmp_path):
    other = await rehearse(new_agent(name="other"), await chatted(session, 1))

    assert (counts(other), other.ok, (await rehearse(new_agent(), tmp_path)).ok) == ((1, 0, 0, 1), False, False)
    assert "No agent named default" in other.skips[0].cause


@pytest.mark.parametrize(("answers", "failures", "ok"), [(2, 1, True), (3, 2, False), (20, 2, True), (20, 3, False)])
async def test_a_few_skips_pass_and_over_a_tenth_do_not(session, answers, failures, ok):
    agent = new_agent(*[ModelError("final", "Too long.")] * failures)

    report = await rehearse(agent, await chatted(session, answers))

    assert (report.skipped, report.ok, "a tenth" in (report.incomplete or "")) == (failures, ok, not ok)


async def test_a_limit_on_cost_fails_it_if_even_one_answer_is_left_out(session):
    await chatted(session, 3)

    cut, whole = [await rehearse(new_agent(then=["Done.", A_DOLLAR], price=PRICE), session, max_cost=n) for n in (2, 3)]

    assert (counts(cut), cut.ok, "stopped early" in cut.incomplete) == ((3, 2, 0, 1), False, True)
    assert (counts(whole), whole.ok, whole.incomplete) == ((3, 3, 0, 0), True, None)


async def test_an_answer_that_a_fork_inherited_is_compared_once(session):
    fork = await chatted(await (await chatted(session, 2)).fork(), 1)

    both, alone = [await rehearse(new_agent(then=Call("lookup", order=1)), one) for one in ([fork, session], fork)]

    assert sorted(one.session_id for one in both.changed) == sorted([session.id, session.id, fork.id])
    assert [one.session_id for one in alone.changed] == [fork.id] * 3


async def test_a_session_is_folded_once(session, monkeypatch):
    folded, fold = [], running.fold_records
    monkeypatch.setattr(running, "fold_records", lambda state, some: (folded.extend(some), fold(state, some)))

    assert (await rehearse(new_agent(), await chatted(session, 5))).same == 5
    assert (seqs := [record["seq"] for record in folded if record["type"] == "message_end"]) == sorted(set(seqs))


def refund_with(**schema):
    return RemoteTool("refund", description="Pay money back.", schema={"type": "object"} | schema, approval=True)


@pytest.mark.parametrize(
    ("settings", "broken", "affected"),
    [
        ({}, [], []),
        ({"tools": []}, ["no tool named 'refund'"], []),
        ({"tools": [refund_with(required=["reason"])]}, ["reason"], []),
        ({"tools": [refund_with(properties={"amount": {"default": 500}})]}, [], ["asked again"]),
        ({"name": "renamed"}, ["No agent named default"], []),
    ],
)
async def test_an_open_approval_that_could_not_finish_is_listed(office, session, settings, broken, affected):
    [approval] = await asking(office, session, Call("refund", order=7))

    report = await rehearse(new_agent(Call("refund", order=7), **settings), session)

    for waits, parts in ((report.broken, broken), (report.affected, affected)):
        assert [(one.wait_id, part in one.reason) for one, part in zip(waits, parts, strict=True)] == [
            (approval, True)
        ] * len(parts)
    assert report.ok == (not broken)


async def test_a_question_can_still_be_answered_without_its_tool(office):
    session = await office.open(workspace=False, ask_user=True)
    office.model.add(Call("ask_user", question="Which?"))
    await session.prompt("Go.")
    await until(lambda: office.events(session, "wait_started"))

    report = await rehearse(new_agent(), session)

    assert (report.broken, [one.tool for one in report.affected]) == ([], ["ask_user"])
