"""What real services send is held against the files in schemas/."""

import base64
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.support.stack import Caller, Refused, caller, replica
from tests.support.waiting import until
from turnstream import Agent, Capability, ToolContext, command, tool
from turnstream.protocol.commands import REPLIES, ROOT_COMMANDS, SESSION_COMMANDS
from turnstream.protocol.events import EVENT_TYPES
from turnstream.store.lifecycle.importing import import_session
from turnstream.testing import Call, Hold, ModelError, ScriptedModel, Think

SCHEMAS = Path(__file__).parents[2] / "schemas"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def validator(name, definition=None):
    """A strict one: a field that the schema does not name is a fault here, though subscribers allow it."""
    schema = json.loads((SCHEMAS / f"{name}.schema.json").read_bytes())
    for each in schema["$defs"].values():
        if "properties" in each:
            each["additionalProperties"] = False
    return Draft202012Validator({"$defs": schema["$defs"], "$ref": f"#/$defs/{definition}"} if definition else schema)


@tool(approval=True)
async def refund(order: int, ctx: ToolContext) -> str:
    """Refund an order."""
    await ctx.progress("refunding")
    return (await ctx.call("receipt")).text


@tool
async def receipt() -> str:
    """Write a receipt."""
    return "refunded"


@command
def hello(args: str) -> str:
    """Greet."""
    return f"Hello, {args}."


class Recorder(Caller):
    def __init__(self, nc, namespace):
        super().__init__(nc, namespace)
        self.exchanges, self.refusals = [], []

    async def request(self, subject, body, timeout_s=30):
        reply = json.loads(
            (await self.nc.request(f"{self.namespace}.api.{subject}", json.dumps(body).encode(), 30)).data
        )
        if "error" in reply:
            self.refusals.append(reply)
            raise Refused(reply["error"])
        self.exchanges.append((subject.rpartition(".")[2], body, reply))
        return reply

    async def state_with(self, session, holds):
        async def look():
            state = await self.call(session, "get_state")
            return holds(state) and state

        return await until(look, what="a state")


async def run_with_an_approval_and_a_retry(api, model):
    session, hold = await api.create(name="n", key="k", metadata={"a": 1}), Hold()
    model.add(ModelError("transient", "busy"), [Think("Hm."), "Well, ", hold, Call("refund", order=7)], "Done.")
    await api.call(
        session,
        "prompt",
        message="Refund.",
        actor="ann",
        images=[{"type": "image", "data": PIXEL, "mimeType": "image/png"}],
    )
    await hold.reached()
    await api.state_with(session, lambda state: "partial" in state)
    await api.call(session, "steer", message="Quickly.")
    await api.call(session, "follow_up", message="Thanks.")
    await api.call(session, "clear_queue")
    with pytest.raises(Refused):
        await api.call(session, "prompt", message="Busy?")
    hold.release()
    [approval] = (await api.state_with(session, lambda state: state["pendingApprovals"]))["pendingApprovals"]
    await api.call(session, "resume_pending")
    await api.call(session, "approve", approvalId=approval["approvalId"], allow=True, actor="bo")
    await api.state_with(session, lambda state: state["status"] == "idle")
    left = (await api.call(session, "follow_up", message="One more."))["inputId"]
    await api.call(session, "edit_input", inputId=left, message="Two more.", actor="bo")
    await api.call(session, "run_input", inputId=left, wait=True)
    await api.call(session, "rate", inputId=left, score=-1, comment="Curt.", actor="bo")
    await api.call(session, "get_events", types=["input_edited"])
    await api.call(session, "resume_pending")
    return session


async def summarise(api, model, session):
    point = (await api.call(session, "get_state"))["seq"]
    await api.call(session, "prompt", message="More. " * 200, wait=True)
    model.add(ModelError("final", "no"))
    with pytest.raises(Refused):
        await api.call(session, "rewind", seq=point, summarize=True, wait=True)
    await api.call(session, "rewind", seq=point, summarize=True, wait=True)
    await api.call(session, "get_messages")
    await api.call(session, "prompt", message="Again. " * 200, wait=True)
    model.add(ModelError("transient", "busy"))
    await api.call(session, "compact", wait=True)
    await api.call(session, "bash", command="echo hi", id="b", wait=True)
    await api.call(session, "get_messages")


async def lose_and_regain_a_guest(api):
    session, guest = await api.create(), {"name": "guest", "token": "t"}
    await api.call(session, "prompt", message="Hello.", guest=guest)
    await api.state_with(session, lambda state: state["status"] == "awaiting_guest")

    async def describe(message):
        await message.respond(b'{"name": "guest", "instructions": "", "tools": []}')

    await api.nc.subscribe(f"{api.namespace}.guest.{session}.t", cb=describe)
    await api.call(session, "resume_pending", guest=guest, wait=True)


def refuse_poison(request):
    return ModelError("rejected", "No.") if "Poison." in request.messages[0].text else "An answer."


async def withhold_and_restore(api):
    session = await api.create(agent="picky")
    for message in ("Poison.", "Hello."):
        await api.call(session, "prompt", message=message, wait=True)
    await api.call(session, "restore_withheld")


async def wait_and_retry(api, model):
    session = await api.create()
    model.add(Call("ask_user", question="Which?"), ModelError("final", "no"), Call("picky", task="Look."))
    await api.call(session, "prompt", message="Go.", tools=[{"name": "own", "schema": {"type": "object"}}])
    [wait] = (await api.state_with(session, lambda state: state["waits"]))["waits"]
    await api.call(session, "resolve", waitId=wait["waitId"], content="That.", details={"n": 1})
    await api.state_with(session, lambda state: state["status"] == "idle")
    await api.call(session, "retry", wait=True)
    await api.call(session, "schedule", timerId="weekly", message="Hi.", cron="0 9 * * MON", timezone="Europe/Berlin")
    upload = (await api.call(session, "put_piece", data="YQ=="))["upload"]
    await api.call(session, "write_file", path="/a", upload=upload, size=1)
    await api.call(session, "list_files")
    for name in ("read_file", "delete_file"):
        await api.call(session, name, path="/a")
    memory = (await api.request("open_memory", {"name": "anna"}))["sessionId"]
    await api.call(memory, "write_file", path="/MEMORY.md", data="YQ==")
    await api.request("list", {})
    await api.call(session, "unschedule", timerId="weekly")
    await api.call(session, "schedule", timerId="now", message="Hi.", afterS=0)
    await api.state_with(session, lambda state: state["status"] == "idle")


@tool
async def again(ctx: ToolContext) -> None:
    """Have another run begin at once."""
    await ctx.schedule("again", "Again.", after_s=0)


def call_again(request):
    return Call("again") if request.messages[-1].role == "user" else "Set."


async def slow_a_chain(api, feed):
    await api.call(await api.create(agent="restless"), "prompt", message="Go.")
    await until(lambda: any(event["type"] == "chain_slowed" for event in feed), what="a slowed chain")


async def fit_a_backend(api, model):
    session = await api.create(instructions="Be brief.", messages=[{"role": "user", "content": "Hi."}])
    model.add("Not data.", Call("final_result", ok=True))
    files = [{"name": "a.txt", "mimeType": "text/plain", "data": "YQ=="}]
    await api.call(session, "prompt", message="Go.", files=files, outputSchema={"type": "object"}, wait=True)
    await api.call(session, "get_request", seq=(await api.call(session, "get_messages"))["messages"][2]["seq"])
    await api.call(session, "set_instructions", instructions="Be kind.")
    await api.call(session, "set_metadata", metadata={"tier": "gold"})
    await api.call(session, "set_agent", agent="picky")


async def send_the_other_commands(api, session):
    for name, body in {
        "set_session_name": {"name": "renamed"},
        "set_thinking_level": {"level": "low"},
        "set_model": {"model": "ollama/other"},
        "append_entry": {"customType": "note", "data": [1]},
        "execute_command": {"name": "hello", "args": "you"},
        "redact": {"text": "Quickly", "actor": "bo", "reason": "asked for", "wait": True},
        **{
            name: {}
            for name in ("abort", "abort_retry", "abort_bash", "get_commands", "get_events", "republish", "fork")
        },
    }.items():
        await api.call(session, name, **body)
    await api.request("list", {})
    await api.request("agents", {})
    await api.request("set_tenant", {"tenant": "acme", "maxRuns": None, "monthlyCost": 9.5})
    await api.request("get_tenant", {"tenant": "acme"})


async def send_what_is_too_large(api):
    session, ref, offset = await api.create(), None, 0
    body = json.dumps({"customType": "large", "data": "x" * 1_200_000}).encode()
    while offset < len(body):
        data = base64.b64encode(body[offset : offset + 700_000]).decode()
        uploaded = await api.call(session, "put_blob", data=data, ref=ref, offset=offset)
        ref, offset = uploaded["ref"], uploaded["offset"]
    await Caller(api.nc, api.namespace).call(session, "append_entry", ref=ref)
    stub = (await api.call(session, "get_events"))["events"][-1]
    await api.call(session, "get_blob", ref=stub["ref"])
    return stub


async def test_every_event_command_and_reply_of_real_services_fits_its_schema(nats_url, namespace, monkeypatch):
    monkeypatch.setattr("turnstream.engine.waiting.pace.BURST", 0)
    model = ScriptedModel(then="An answer.", reasoning=True)
    agent = Agent(
        name="default",
        model=model,
        tools=[refund, receipt],
        capabilities=[Capability(name="greeting", commands=[hello])],
        shell=True,
        record_requests=True,
        memory=lambda ctx: "anna",
        ask_user=True,
        client_tools=True,
        subagents=["picky"],
        retry={"base_delay_ms": 1},
        compaction={"keep_recent_tokens": 1},
    )
    picky = Agent(name="picky", model=ScriptedModel(then=refuse_poison))
    restless = Agent(name="restless", model=ScriptedModel(then=call_again), tools=[again])
    async with replica(nats_url, namespace, agent, picky, restless) as services, caller(nats_url, namespace) as plain:
        api = Recorder(plain.nc, namespace)
        live, feed = await api.listen("live.>"), await api.listen("events.>")
        session = await run_with_an_approval_and_a_retry(api, model)
        await summarise(api, model, session)
        await lose_and_regain_a_guest(api)
        await withhold_and_restore(api)
        await wait_and_retry(api, model)
        await slow_a_chain(api, feed)
        await fit_a_backend(api, model)
        await send_the_other_commands(api, session)
        stub = await send_what_is_too_large(api)
        commits = (await api.call(await api.create(), "get_commits"))["commits"]
        await import_session(services.store, [commit.encode() for commit in commits], lambda _: None)
        await api.call(session, "close", wait=True)
        await until(lambda: any(event["type"] == "session_closed" for event in feed), what="the feed")
        await api.call(session, "delete", wait=True)
        await api.call(session, "get_events")
        await until(lambda: {"session_deleted", "session_imported", "session_forked"} <= {e["type"] for e in feed})

    assert {event["type"] for event in live + feed} == EVENT_TYPES.keys()
    assert stub in live
    events = validator("events")
    for event in {json.dumps(event): event for event in live + feed}.values():
        events.validate(event)

    assert {name for name, _, _ in api.exchanges} == (ROOT_COMMANDS | SESSION_COMMANDS).keys() == REPLIES.keys()
    checks = {name: (validator("commands", name), validator("replies", name)) for name in REPLIES}
    for name, body, reply in api.exchanges:
        checks[name][0].validate(body)
        checks[name][1].validate(reply)
    for refusal in api.refusals:
        validator("replies", "ErrorReply").validate(refusal)

    messages = [message for name, _, reply in api.exchanges if name == "get_messages" for message in reply["messages"]]
    assert len({message["role"] for message in messages}) == 6
    for message in messages:
        validator("messages").validate(message)
