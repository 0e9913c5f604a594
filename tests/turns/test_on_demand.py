"""Tools that the model is offered only once it has found them."""

import pytest

from tests.support.desk import seen
from turnstream import Agent, Block, Compaction, Hooks, ToolContext, tool
from turnstream.agents.tools.search import ToolIndex
from turnstream.engine.run import found_tools
from turnstream.engine.state import Search, State
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.tools import ToolSpec
from turnstream.testing import Call, ScriptedModel


@tool(on_demand=True, approval=True)
def refund(order: int) -> str:
    """Pay an order's price back."""
    return "refunded"


@tool(on_demand=True)
def forecast(city: str) -> str:
    """Tell the weather."""
    return "rain"


async def outlook(ctx: ToolContext):
    return await ctx.call("forecast", city="Oslo")


TOOLS = [refund, forecast, outlook]
FIRST = ["outlook", "search_tools"]


def offered(request):
    return [spec.name for spec in request.tools]


def search(query):
    return Call("search_tools", query=query)


async def offered_next(desk, session):
    await session.run()
    return offered(desk.model.requests[-1])


async def test_a_search_only_appends_and_a_found_tool_keeps_its_approval_and_hooks(desk):
    hooked = []
    hooks = Hooks(pre_tool_use=lambda ctx, call: hooked.append(call.name))
    script = search("weather"), search("refunds and weather"), Call("refund", order=7)
    session = await desk.start(*script, tools=TOOLS, hooks=hooks)
    await session.prompt(message="Go.")
    await session.approve(approvalId=(await session.logged("approval_requested"))["approvalId"], allow=True)
    await session.logged("agent_settled")

    both = [*FIRST, "forecast", "refund"]
    assert list(map(offered, desk.model.requests)) == [FIRST, both[:-1], both, both]
    assert seen(desk.model.requests[-1])[-1] == "refunded"
    assert hooked == ["search_tools", "search_tools", "refund"]


async def test_only_a_nested_call_may_use_a_tool_that_was_not_found_and_no_error_lists_such_tools(desk):
    session = await desk.start([Call("forecast", city="Oslo"), Call("outlook"), Call("guess")], tools=TOOLS)
    await session.run()

    assert seen(desk.model.requests[-1])[-3:] == [
        "Not run: find forecast with search_tools first, to see how it is called.",
        "rain",
        "There is no tool named 'guess'. The tools are: outlook, search_tools.",
    ]
    assert offered(desk.model.requests[-1]) == FIRST


async def test_what_was_found_outlives_a_compaction_and_follows_forks_and_rewinds(desk):
    compaction = Compaction(keep_recent_tokens=0, model=ScriptedModel(then="A summary."))
    session = await desk.start("Hello.", search("weather"), tools=TOOLS, compaction=compaction)
    await session.run()
    before = await session.head()
    await session.run()
    await session.run()
    await session.compact()
    assert (await session.logged("compaction_end"))["result"]
    after = await session.head()

    assert await offered_next(desk, session) == [*FIRST, "forecast"]
    assert not any("forecast" in text for text in seen(desk.model.requests[-1]))
    assert await offered_next(desk, await desk.fork(session)) == [*FIRST, "forecast"]
    assert await offered_next(desk, await desk.fork(session, seq=before)) == FIRST
    await session.rewind(seq=before)
    assert await offered_next(desk, session) == FIRST
    assert await offered_next(desk, await desk.fork(session)) == FIRST
    await session.rewind(seq=after)
    assert await offered_next(desk, session) == [*FIRST, "forecast"]


@pytest.mark.parametrize(("verdict", "found"), [("Masked.", ["forecast"]), (Block("No."), [])])
async def test_a_search_counts_unless_a_hook_withholds_its_result(desk, verdict, found):
    hooks = Hooks(post_tool_use=lambda ctx, call, reply: verdict)
    session = await desk.start(search("weather"), tools=TOOLS, hooks=hooks)

    assert await offered_next(desk, session) == [*FIRST, *found]


def test_when_a_request_is_full_the_tools_found_longest_ago_give_way():
    names = [f"tool_{number}" for number in range(130)]
    searches = [Search(1, (name,)) for name in [*names, "tool_0", "gone"]]

    assert found_tools.offered(State(seq=1, searches=tuple(searches)), names, others=8) == ["tool_0", *names[11:]]


def test_an_agent_with_tools_on_demand_cannot_have_a_search_tools_of_its_own():
    own = tool(outlook, name="search_tools")
    Agent(name="default", tools=[own])
    with pytest.raises(ConfigError, match="Two tools are named 'search_tools'"):
        Agent(name="default", tools=[own, forecast])


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("listing issue", ["listGitHubIssues"]),
        ("github", ["listGitHubIssues"]),
        ("invoices", ["send_invoice", "ledger"]),
        ("send_invoice", ["send_invoice"]),
        ("iban", ["ledger"]),
        ("天气", ["sky"]),
        ('"iban* NEAR( -x: AND \x00', ["ledger"]),
        ("the", []),
        ("", []),
    ],
)
def test_a_search_ranks_by_stems_of_names_descriptions_and_parameters(query, names):
    nested = {"properties": {"payee": {"properties": {"iban": {"type": "string"}}}}}
    specs = [
        ToolSpec(name="ledger", description="Book the invoice.", schema=nested),
        ToolSpec(name="send_invoice", description="Mail the bill.", schema={}),
        ToolSpec(name="listGitHubIssues", description="", schema={}),
        ToolSpec(name="sky", description="查询天气预报", schema={}),
    ]

    assert [spec.name for spec in ToolIndex(specs).search(query)] == names
