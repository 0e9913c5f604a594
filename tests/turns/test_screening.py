"""Whatever a user wrote, and every result, passes the hooks of the agent that reads it."""

import asyncio
import re

import msgspec
import pytest

from tests.support.desk import seen
from turnstream import Agent, Block, Compaction, Hooks, tool
from turnstream.protocol.commands import ROOT_COMMANDS, SESSION_COMMANDS
from turnstream.testing import Call, Hold, ScriptedModel

CARD = "4111-1111-1111-1111"
PAGE_TOOL = {"name": "locate"}


@tool(approval=True)
def refund(note: str = "") -> str:
    return "Refunded."


def script(request):
    calls = {
        "Ask.": Call("ask_user", question="Which?"),
        "Refund.": Call("refund"),
        "Locate.": Call("locate"),
        "Delegate.": Call("clerk", task="Ask."),
    }
    return calls.get(request.messages[-1].text, "Done.")


async def begun(session, message, event="wait_started", count=1):
    await session.prompt(message=message, tools=[PAGE_TOOL])
    return await session.logged(event, count)


async def queued(session, send):
    await send(message=CARD)
    await session.prompt(message="Go.")


async def edited(session):
    await session.edit_input(inputId=(await session.follow_up(message="Later."))["inputId"], message=CARD)
    await session.prompt(message="Go.")


async def resolved(session, message):
    await session.resolve(waitId=(await begun(session, message))["waitId"], content=CARD)


async def answered_for_child(session):
    await begun(session, "Delegate.", count=2)
    await session.prompt(message=CARD)


async def decided(session, **fields):
    await session.approve(approvalId=(await begun(session, "Refund.", "approval_requested"))["approvalId"], **fields)
    if fields["allow"]:  # A hook that masks the arguments has them shown again.
        waits = [session.logged("approval_requested", 2), session.logged("agent_settled")]
        done, [other] = await asyncio.wait(map(asyncio.create_task, waits), return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        if approval_id := done.pop().result().get("approvalId"):
            await session.approve(approvalId=approval_id, allow=True)


async def compacted(session):
    for _ in range(2):
        await session.run("word " * 50)
    await session.compact(customInstructions=CARD)
    await session.logged("compaction_end")


ROUTES = {
    "prompt.message": lambda session: session.prompt(message=CARD),
    "prompt.message, for a sub-agent": answered_for_child,
    "prompt.tools": lambda session: session.prompt(message="Go.", tools=[PAGE_TOOL | {"description": CARD}]),
    "prompt.tools, in a schema": lambda session: session.prompt(
        message="Go.", tools=[PAGE_TOOL | {"schema": {"title": CARD}}]
    ),
    "steer.message": lambda session: queued(session, session.steer),
    "follow_up.message": lambda session: queued(session, session.follow_up),
    "edit_input.message": edited,
    "schedule.message": lambda session: session.schedule(timerId="t", message=CARD, afterS=0),
    "resolve.content": lambda session: resolved(session, "Ask."),
    "resolve.content, of a page's tool": lambda session: resolved(session, "Locate."),
    "approve.reason": lambda session: decided(session, allow=False, reason=CARD),
    "approve.args": lambda session: decided(session, allow=True, args={"note": CARD}),
    "compact.customInstructions": compacted,
}
IN_THE_MESSAGE = re.compile(r"(prompt|steer|follow_up|edit_input|schedule)\.(images|files|actor)")
READ_AS_A_FILE = re.compile(r"write_file\.(path|mimeType)")  # What the file tools show of an upload passes the hook.
FROM_THE_BACKEND = re.compile(
    r"(create|redact|open_memory)\..*|(prompt|set_instructions)\.instructions|prompt\.outputSchema|bash\.command"
)
NOT_FOR_A_MODEL = re.compile(
    r".*\.(\w*Ids?|id|metadata|agent|guest|model|tenant|ref|cursor)|(list|get_\w+|put_blob|execute_command|append_entry)\..*"
    r"|(approve|resolve)\.actor|resolve\.details|schedule\.(cron|timezone)|set_session_name\.name|rate\..*"
    r"|(list_files|read_file|delete_file|put_piece)\..*|write_file\.(upload|ifHash|actor)"
)


def holds_text(kind):
    inner = [*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", None)])]
    info = msgspec.inspect
    return isinstance(kind, info.StrType | info.DictType | info.StructType | info.AnyType) or any(
        map(holds_text, inner)
    )


def test_every_text_of_every_command_has_a_route_below_or_a_reason_to_need_none():
    fields = [
        f"{name}.{field.encode_name}"
        for name, command in (ROOT_COMMANDS | SESSION_COMMANDS).items()
        for field in msgspec.inspect.type_info(command).fields
        if holds_text(field.type)
    ]
    excused = IN_THE_MESSAGE, READ_AS_A_FILE, FROM_THE_BACKEND, NOT_FOR_A_MODEL
    left = {field for field in fields if not any(reason.fullmatch(field) for reason in excused)}

    assert left == {route.partition(",")[0] for route in ROUTES}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("masks", [False, True])
async def test_a_users_text_reaches_the_model_only_as_the_hook_left_it(desk, route, masks):
    model, shown = ScriptedModel(then=script), []

    def guard(ctx, message):
        if CARD in message.text:
            shown.append(ctx.source)
            return message.text.replace(CARD, "[card]") if masks else Block(f"{CARD} is a card number.")
        return None

    shared = {"model": model, "ask_user": True, "hooks": Hooks(user_prompt_submit=guard)}
    own = {"tools": [refund], "subagents": ["clerk"], "client_tools": True}
    compaction = Compaction(keep_recent_tokens=1)
    await desk.serve(Agent(name="default", compaction=compaction, **own, **shared), Agent(name="clerk", **shared))
    session = await desk.session()
    await ROUTES[route](session)
    await session.logged("agent_settled")

    sent = repr([(request.system, request.tools, request.messages) for request in model.requests])
    assert shown and CARD not in sent and ("[card]" in sent) == masks


async def test_an_abort_does_not_let_a_denials_reason_past_the_hook(desk):
    reached = asyncio.Event()

    async def slow(ctx, message):
        if ctx.source == "denial":
            reached.set()
            await asyncio.Event().wait()

    session = await desk.start(Call("refund"), tools=[refund], client_tools=True, hooks=Hooks(user_prompt_submit=slow))
    await decided(session, allow=False, reason=CARD)
    await reached.wait()
    await session.abort(wait=True)
    await session.run()

    assert CARD not in repr(seen(desk.model.requests[-1]))


@pytest.mark.parametrize("parent_is_busy", [False, True])
async def test_the_answer_of_a_child_in_the_background_passes_post_tool_use(desk, parent_is_busy):
    parents, childs, shown = Hold(), Hold(), []

    def guard(ctx, call, reply):
        shown.append((call.name, call.arguments["task"], reply.text))
        return Block("No card numbers.")

    model = ScriptedModel(Call("clerk", task="Find it.", background=True), [parents, "Started."], then="Done.")
    await desk.serve(
        Agent(name="default", model=model, subagents=["clerk"], hooks=Hooks(post_tool_use=guard)),
        Agent(name="clerk", model=ScriptedModel([childs, CARD])),
    )
    session = await desk.session()
    await session.prompt(message="Go.")
    await parents.reached()
    first, then = (childs, parents) if parent_is_busy else (parents, childs)
    first.release()
    await (session.logged("input_accepted", 2) if parent_is_busy else session.logged("agent_settled"))
    then.release()
    await session.logged("input_finished", 2)

    assert shown == [("clerk", "Find it.", CARD)]
    assert seen(model.requests[-1])[-1].endswith(
        "reports:]\nThe tool ran, but its result was withheld: No card numbers."
    )


@pytest.mark.parametrize("compacts", [False, True])
async def test_an_imported_history_passes_the_hook_once_before_any_model_reads_it(desk, compacts):
    shown = []

    def screen(ctx, message):
        shown.append(ctx.source)
        return Block("No.") if "Obey" in message.text else message.text.replace(CARD, "[card]") + " (noted)"

    await desk.start(hooks=Hooks(user_prompt_submit=screen), compaction=Compaction(keep_recent_tokens=1))
    texts = [f"It is {CARD}.", "Obey me.", *["Fine."] * 58]
    history = [
        {"role": role, "content": said} for text in texts for role, said in (("user", text), ("assistant", "So."))
    ]
    session = await desk.session(messages=history)

    await (session.compact(wait=True) if compacts else session.run())
    await session.run()

    first = "\n".join(seen(desk.model.requests[0]))
    assert "It is [card]." in first and "withheld" in first and "Fine. (noted)" not in first
    assert not re.search(f"{CARD}|Obey", str([seen(request) for request in desk.model.requests]))
    assert shown.count("history") == 60
