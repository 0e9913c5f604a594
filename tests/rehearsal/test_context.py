"""With an unchanged agent, a rehearsal sends the very bytes that were recorded."""

import pytest

from tests.rehearsal.shop import exported, lookup
from tests.support.model_server import APIS, ModelServer
from tests.support.waiting import until
from turnstream import Agent, Compaction, File, Hooks, HttpProvider, Input, Model, rehearse, tool
from turnstream.providers.request import as_json
from turnstream.testing import Call, Hold


class Tap(HttpProvider):
    sent: list[bytes]

    async def _send(self, request, body, draft):
        self.sent.append(body)
        await super()._send(request, body, draft)


@tool(on_demand=True)
async def track_parcel(order: int) -> str:
    """Track a parcel."""
    return "In Lisbon. " * 5_000


async def recorded(office, session):
    answers = [one for one in await office.events(session, "message_end") if one["message"]["role"] == "assistant"]
    bodies = [await office.client.request("get_request", {"seq": one["seq"]}, session.id) for one in answers]
    return [one["body"].encode() for one in bodies]


def calling(name, **args):
    return {"thinking": "Let me see.", "tool_calls": [{"id": f"call_{name}", "name": name, "args": args}]}


@pytest.mark.parametrize("api", APIS)
async def test_with_summaries_files_memory_found_tools_scripts_and_guards(office, api, tmp_path):
    (skill := tmp_path / "skills/returns").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: returns\ndescription: How to take goods back.\n---\nBe kind.")
    async with ModelServer() as server, Tap(Model(**server.config(api).model_dump())) as tap:
        tap.sent = []
        settings = {
            "model": tap,
            "record_requests": True,
            "instructions": lambda ctx: f"You serve {ctx.metadata['user']}, on the {ctx.metadata['plan']} plan.",
            "compaction": Compaction(keep_recent_tokens=1),
            "hooks": Hooks(
                before_log=lambda ctx, text: text.replace("4111-1111", "[card]"),
                post_answer=lambda ctx, message: message.text.replace("swordfish", "[word]"),
            ),
            "memory": "user",
            "skills": [skill.parent],
            "code": True,
        }
        await office.open(lookup, track_parcel, **settings)
        memory = await office.client.open_memory("anna")
        await memory.files.write("/MEMORY.md", "Wants euros.")
        session = await office.client.create_session(metadata={"user": "anna", "plan": "free"})
        server.script(calling("search_tools", query="parcel"), calling("track_parcel", order=1), {"text": "swordfish"})
        await session.run(Input("My card is 4111-1111.", files=[File.of("notes.txt", "line\r\n" * 20)]))
        await memory.files.write("/MEMORY.md", "Wants pounds.")
        await office.client.request("set_metadata", {"metadata": {"user": "anna", "plan": "gold"}}, session.id)
        server.script(calling("write_file", path="/outputs/a.txt", text="A"))
        await session.run("Write it down.")
        await session.compact()
        await until(lambda: office.events(session, "compaction_end"))
        await office.client.request("set_instructions", {"instructions": "Be brief."}, session.id)
        await session.run("And now?")
        await memory.files.write("/MEMORY.md", "Written later.")
        bodies, agent = await recorded(office, session), Agent(name="default", tools=[lookup, track_parcel], **settings)

        for source in (session, await exported(session, tmp_path / "export.jsonl")):
            tap.sent = []
            assert (await rehearse(agent, source)).skips == []
            assert tap.sent == bodies

    assert len(bodies) == 6
    wanted = [b"euros", b"pounds", b"gold", b"[card]", b"[word]", b"Summary of", b"Be brief", b"run_code", b"notes.txt"]
    assert [part for part in wanted if part not in b"".join(bodies)] == []


async def test_what_changed_while_the_model_answered_was_not_in_its_request(office):
    session = await office.open(record_requests=True)
    office.model.add([hold := Hold(), "Done."])
    await session.prompt("Go.")
    await hold.reached()
    await office.client.request("set_instructions", {"instructions": "Too late."}, session.id)
    hold.release()
    await until(lambda: office.events(session, "agent_settled"))

    await rehearse(Agent(name="default", model=office.model, workspace=True), session)

    assert [as_json(request, "scripted") for request in office.model.requests[1:]] == await recorded(office, session)


async def test_a_redacted_text_is_sent_to_no_model_again(office):
    session = await office.open(lookup)
    await office.results(session, Call("lookup", order=1, note="hunter2-secret"))
    await session.redact("hunter2-secret")
    office.model.add(Call("lookup", order=1, note="[redacted]"))

    report = await rehearse(Agent(name="default", model=office.model, tools=[lookup]), session)

    assert (report.same, report.skips) == (2, [])
    assert b"hunter2" not in as_json(office.model.requests[-1], "scripted")
