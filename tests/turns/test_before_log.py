"""No text from outside is stored before `before_log` has passed it."""

import io
import json
import re
import zipfile
from base64 import b64decode, b64encode

import msgspec
import pytest

import turnstream
from tests.support import office
from tests.support.cards import CARD, has_card, mask, stored
from tests.support.desk import refusal, seen
from tests.turns.test_screening import holds_text
from turnstream import Agent, Block, CommandError, Compaction, Defer, File, Hooks, ToolContext, ToolReply, tool
from turnstream.messages import Citation, TextContent
from turnstream.protocol.commands import ROOT_COMMANDS, SESSION_COMMANDS
from turnstream.testing import Call, ModelError, ScriptedModel

OTHERS = ("api", "fanout", "compaction")
DATA = {"note": [f"Mine is {CARD}."], CARD: 1, "number": int(CARD)}
SIGNED = {"actor": CARD, "metadata": DATA}
INPUT = {"message": CARD, "files": [File.of(f"{CARD}.txt", CARD).raw]} | SIGNED
HISTORY = [
    {"role": "system", "content": CARD},
    {"role": "user", "content": CARD, "name": CARD},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "pay", "input": DATA}]},
    {"role": "tool", "tool_call_id": "c", "content": CARD},
]
BODIES = {
    "create": {"name": CARD, "metadata": DATA, "instructions": CARD, "messages": HISTORY},
    "prompt": INPUT
    | {"tools": [{"name": "a", "description": CARD}], "outputSchema": {"title": CARD}, "instructions": CARD},
    "steer": INPUT,
    "follow_up": INPUT,
    "edit_input": {"message": CARD, "actor": CARD},
    "rate": {"score": 1, "comment": CARD, "actor": CARD},
    "bash": {"command": f"echo {CARD}"},
    "compact": {"customInstructions": CARD},
    "set_session_name": {"name": CARD},
    "set_instructions": {"instructions": CARD},
    "set_metadata": {"metadata": DATA},
    "append_entry": {"customType": "note", "data": DATA},
    "approve": {"allow": True, "actor": CARD, "reason": CARD, "args": {"note": CARD}},
    "resolve": {"content": CARD, "details": DATA, "actor": CARD},
    "schedule": {"timerId": "t", "afterS": 3_600, "message": CARD} | SIGNED,
    "write_file": {"path": "/a.txt", "data": b64encode(CARD.encode()).decode(), "actor": CARD},
    "delete_file": {"path": "/a.txt", "actor": CARD},
}
NAMES_SOMETHING = re.compile(
    r".*\.(\w*Ids?|id|agent|guest|model|tenant|key|ref|upload|ifHash|mimeType|customType|path|cron|timezone)|open_memory\.name"
)
NOT_STORED_OR_NO_TEXT = re.compile(r"(list|list_\w+|get_\w+|execute_command)\..*|redact\..*|.*\.images")


@tool(approval=True)
def refund(note: str = "") -> str:
    return "Refunded."


def job() -> Defer:
    return Defer()


def guarded(hook=mask, *answers, **settings):
    model = ScriptedModel(
        *answers, then=lambda request: {"Refund.": Call("refund"), "Begin.": Call("job")}.get(seen(request)[-1], "{}")
    )
    own = {"tools": [refund, job], "shell": True, "workspace": True, "client_tools": True, "record_requests": True}
    own |= {"name": "default", "model": model, "compaction": Compaction(keep_recent_tokens=1)}
    return Agent(**own | {"hooks": Hooks(before_log=hook)} | settings)


async def ready_for(session, command):
    """Bring the session to where it takes this command, and give the fields that depend on that."""
    match command:
        case "edit_input":
            return {"inputId": (await session.follow_up(message="Later."))["inputId"]}
        case "rate":
            return {"inputId": (await session.run("Hello."))["inputId"]}
        case "approve":
            await session.prompt(message="Refund.")
            return {"approvalId": (await session.logged("approval_requested"))["approvalId"]}
        case "resolve":
            await session.prompt(message="Begin.")
            return {"waitId": (await session.logged("wait_started"))["waitId"]}
        case "compact":
            await session.run("word " * 50)
            await session.run("word " * 50)
        case "delete_file":
            await session.write_file(path="/a.txt", data="YQ==")
    return {}


def send(session, command, fields):
    body = BODIES[command] | fields | {"requestId": "r"}
    return session.api.request("create", body) if command == "create" else getattr(session, command)(**body)


def test_every_text_of_every_command_is_tried_below_or_has_a_reason_not_to_be():
    fields = {
        f"{name}.{field.encode_name}"
        for name, command in (ROOT_COMMANDS | SESSION_COMMANDS).items()
        for field in msgspec.inspect.type_info(command).fields
        if holds_text(field.type)
    }
    left = {one for one in fields if not (NAMES_SOMETHING.fullmatch(one) or NOT_STORED_OR_NO_TEXT.fullmatch(one))}

    assert left <= {f"{name}.{field}" for name, body in BODIES.items() for field in body if has_card(body[field])}


@pytest.mark.parametrize("command", BODIES)
async def test_a_command_is_stored_as_the_hook_leaves_it_or_not_at_all(desk, command, caplog):
    broken = []

    def hook(ctx, text):
        return int(f"x{text}") if broken else mask(ctx, text)

    await desk.serve(only=OTHERS)
    async with desk.replica(guarded(hook), only=["turns"]):
        session = await desk.session()
        await desk.serve(guarded(hook), only=["compaction"])
        fields = await ready_for(session, command)
        broken.append(True)
        assert (await refusal(send(session, command, fields))).startswith("failed: Nothing was stored.")
    assert (await refusal(send(session, command, fields))).startswith("unavailable: No worker of the agent")
    assert b"[card]" not in await stored(desk.nc, desk.namespace)

    await desk.serve(guarded(), only=["turns"])
    assert await send(session, command, fields) == await send(session, command, fields)

    everything = await stored(desk.nc, desk.namespace)
    assert b"[card]" in everything and not has_card(everything) and not has_card(caplog.text)


async def test_a_requests_digest_tells_nothing_of_what_was_taken_out(desk):
    await desk.serve(guarded(lambda ctx, text: re.sub(r"\d", "#", text)))
    first = await desk.request("create", {"requestId": "c", "messages": [{"role": "user", "content": "Pin 1234."}]})
    session = await desk.session()
    queued = await session.steer(message="Pin 1234.", requestId="s")

    assert (
        await desk.request("create", {"requestId": "c", "messages": [{"role": "user", "content": "Pin 9999."}]})
        == first
    )
    assert await session.steer(message="Pin 9999.", requestId="s") == queued
    assert (await refusal(session.steer(message="Hello.", requestId="s"))).startswith("conflict")


async def test_what_is_too_large_for_one_message_is_not_readable_in_the_store_on_its_way(desk, nats_url):
    await desk.serve(only=["api"])
    await desk.serve(guarded(), only=["turns"])
    text = f"{CARD} {'words ' * 400_000}{CARD}"
    async with turnstream.connect(nats_url, namespace=desk.namespace) as client:
        session = await client.create_session(messages=[{"role": "user", "content": text}])
        await session.steer(text)
        await session.files.write("/large.txt", text)
        await desk.call(session.id, "put_piece", data=b64encode(b"Never finished: " + CARD.encode()).decode())

        assert await session.files.read("/large.txt") == mask(None, text).encode()
        assert [message.text for message in await session.messages()] == [mask(None, text)]
    assert not has_card(await stored(desk.nc, desk.namespace))


def with_footer(text):
    with zipfile.ZipFile(data := io.BytesIO(office.docx("Dear Sir")), "a") as archive:
        archive.writestr("word/footer1.xml", f"<ftr><p><t>{text[:8]}</t><t>{text[8:]}</t></p></ftr>")
    return data.getvalue()


def pdf(text):
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>"
    words = b"BT /F 12 Tf 50 700 Td <%s> Tj ET" % text.encode().hex().encode()
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[3 0 R]/Count 1>>", page]
    objects += [
        b"<</Length %d>>stream\n%s\nendstream" % (len(words), words),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    return (
        b"%PDF-1.4\n"
        + b"".join(b"%d 0 obj\n%s\nendobj\n" % one for one in enumerate(objects, 1))
        + b"trailer<</Root 1 0 R>>"
    )


FORMS = {
    "a.docx": office.docx,
    "footer.docx": with_footer,
    "a.xlsx": lambda text: office.xlsx(Cards={"A1": text}),
    "a.pdf": pdf,
    "utf16.txt": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
async def test_a_changed_text_file_keeps_its_other_bytes_whatever_its_encoding_is_taken_for(desk, encoding):
    await desk.serve(guarded())
    session, rows = await desk.session(), "Café;£45\r\n{};paid\r\n"

    await session.steer(message="Cards.", files=[File.of("a.csv", rows.format(CARD).encode(encoding)).raw])

    [[file]] = (event["message"]["files"] for event in await session.events("input_accepted"))
    assert b64decode(file["data"]) == rows.format("[card]").encode(encoding)


@pytest.mark.parametrize("workspace", [False, True])
async def test_a_document_keeps_its_bytes_only_if_the_hook_leaves_its_text(desk, workspace):
    await desk.serve(guarded(workspace=workspace))
    session = await desk.session()
    clean = [File.of(name, make("Nothing to hide here.")).raw for name, make in FORMS.items()]

    await session.steer(message="Clean.", files=clean)
    await session.steer(message="Cards.", files=[File.of(name, make(CARD)).raw for name, make in FORMS.items()])

    kept, changed = (event["message"]["files"] for event in await session.events("input_accepted"))
    assert [file["data"] for file in kept] == [file["data"] for file in clean]
    assert [file["name"] for file in changed] == [
        "a.docx.txt",
        "footer.docx.txt",
        "a.xlsx.txt",
        "a.pdf.txt",
        "utf16.txt",
    ]
    assert all("[card]" in b64decode(file["data"]).decode() for file in changed[:-1])
    assert changed[-1]["extracted"]["text"] == "[card]"
    assert not has_card(await stored(desk.nc, desk.namespace))


async def test_a_written_file_keeps_its_form_and_is_refused_where_a_change_would_ruin_it(desk, nats_url):
    await desk.serve(guarded())
    async with turnstream.connect(nats_url, namespace=desk.namespace) as client:
        files = (await client.create_session()).files
        for data in f"\ufeffcard\r\n{CARD}\r\n".encode(), b"\x89PNG\0\1\2", b"":
            await files.write("/a", data)
            assert await files.read("/a") == data.replace(CARD.encode(), b"[card]")
        with pytest.raises(CommandError, match="document has text that may not be stored"):
            await files.write("/a.docx", office.docx(CARD))
        with pytest.raises(CommandError, match="Rename the file"):
            await files.write(f"/{CARD}.txt", "Hello.")


async def test_all_that_a_tool_gives_is_guarded_and_watchers_hear_none_of_it(desk):
    def inner(card: str) -> str:
        raise ValueError(f"{CARD} has expired.")

    async def outer(ctx: ToolContext, card: str) -> ToolReply:
        assert card == CARD
        await ctx.progress(CARD)
        await ctx.append_entry("seen", DATA)
        await ctx.schedule("t", CARD, after_s=3_600)
        await ctx.files.write("/notes.txt", CARD)
        await ctx.call("inner", card=CARD)
        return ToolReply(content=CARD, details=DATA)

    def waits() -> Defer:
        return Defer(data=DATA)

    hooks = Hooks(
        before_log=mask,
        pre_tool_use=lambda ctx, call: {"card": CARD} if call.name == "outer" else None,
        user_prompt_submit=lambda ctx, message: f"{message.text} {CARD}",
    )
    agent = guarded(
        None,
        Call("outer", card="a token"),
        Call("waits"),
        tools=[outer, inner, waits],
        hooks=hooks,
        instructions=lambda ctx: CARD,
    )
    await desk.serve(agent)
    session, heard = await desk.session(), await desk.listen("live.>")
    await session.bash(command=f"printf {CARD[:8]}; printf {CARD[8:]}", wait=True)
    await session.prompt(message="Go.")

    assert (await session.logged("wait_started"))["data"] == {
        "note": ["Mine is [card]."],
        "[card]": 1,
        "number": "[card]",
    }
    nested, own = await session.events("tool_execution_end")
    assert "[card] has expired." in json.dumps(nested) and own["result"]["content"][0]["text"] == "[card]"
    assert "[card]" in json.dumps([event for event in heard if event["type"] == "tool_execution_update"])
    assert not has_card(heard) and not any(event["type"] == "bash_execution_update" for event in heard)
    assert not has_card(await stored(desk.nc, desk.namespace))


@pytest.mark.parametrize("verdict", [lambda text: Block(f"Not {text}."), lambda text: int(f"x{text}"), lambda text: 5])
async def test_a_result_that_does_not_pass_is_withheld_and_the_run_goes_on(desk, verdict, caplog):
    def look() -> str:
        return CARD

    agent = guarded(lambda ctx, text: verdict(text) if CARD in text else text, Call("look"), tools=[look])
    await desk.serve(agent)

    assert (await (await desk.session()).run())["outcome"] == "completed"
    assert "withheld" in seen(agent.model.requests[-1])[-1]
    assert not has_card(await stored(desk.nc, desk.namespace)) and not has_card(caplog.text)


async def test_a_providers_error_and_its_sources_are_guarded(desk):
    cited = TextContent(text="See this.", citations=[Citation(text=CARD)])
    await desk.serve(guarded(mask, ModelError("final", f"{CARD} is refused."), cited))
    session = await desk.session()

    assert (await session.run())["errorMessage"] == "[card] is refused."
    assert (await session.run())["text"] == "See this."
    assert not has_card(await stored(desk.nc, desk.namespace))


async def test_what_an_unguarded_sub_agent_or_guest_gives_passes_the_sessions_own_hook(desk):
    def look() -> str:
        return CARD

    await desk.serve(guarded(mask, Call("clerk", task="Look."), subagents=["clerk"]), only=["turns"])
    await desk.serve(Agent(name="clerk", model=ScriptedModel(CARD, Call("look"), "Done."), tools=[look]))
    session = await desk.session()
    await session.run()
    await session.run(agent="clerk")

    assert [end["result"]["content"][0]["text"] for end in await session.events("tool_execution_end")] == ["[card]"] * 2
    assert not has_card(await session.get_commits())


async def test_a_sub_agents_task_passes_its_own_hook(desk):
    clerk = guarded(name="clerk")
    await desk.serve(
        Agent(name="default", model=ScriptedModel(Call("clerk", task=CARD), "Done."), subagents=["clerk"]), clerk
    )
    await (await desk.session()).run()

    assert seen(clerk.model.requests[0]) == ["[card]"]


async def test_a_hook_that_is_added_later_holds_at_once_and_only_then_does_a_session_reach_format_3(desk):
    async def formats():
        return {json.loads(commit)["v"] for commit in (await session.get_commits())["commits"]}

    await desk.serve(only=["api"])
    async with desk.replica(Agent(name="default", model=ScriptedModel("Done.")), only=["turns"]):
        await (session := await desk.session()).run()
    assert await formats() == {1}

    await desk.serve(guarded(), only=["turns"])
    await session.steer(message=CARD)

    assert 3 in await formats() and not has_card(await stored(desk.nc, desk.namespace))
