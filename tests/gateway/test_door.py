"""What passes between a customer's session token and the services: whose things it may change, and what it is told."""

import json
import typing

import msgspec
import pytest

from tests.gateway.support import SECRET, bearer, post, refusal, watching
from tests.gateway.test_scoped_tokens import http, minted
from tests.support.desk import desk
from tests.support.waiting import until
from turnstream import Block, Capability, CommandError, Compaction, Defer, Hooks, command, tool
from turnstream.gateway.access.refusals import screened_refusals
from turnstream.protocol.commands import REPLIES
from turnstream.protocol.errors import STATUS
from turnstream.protocol.events import AnyEvent
from turnstream.protocol.views import View
from turnstream.testing import Call, Hold, ModelError, ScriptedModel

__all__ = ["desk", "http"]

READS = ["get_events", "get_messages"]
VIEWS = [View("chat"), View("log"), View("chat", approves=True)]


class Customer:
    """Sends commands with a session token, and keeps all that it was told."""

    def __init__(self, http, session, token):
        self.http, self.session, self.token, self.told = http, session, token, []

    async def ask(self, command, **body):
        url = f"/v1/sessions/{self.session.id}/{command}"
        self.told.append((response := await self.http.post(url, json=body, headers=bearer(self.token))).text)
        return response

    async def send(self, command, **body):
        response = await self.ask(command, **body)
        assert response.status_code == 200, response.text
        return response.json()

    async def events(self, after=0):
        events = []
        while page := (await self.send("get_events", after=after + len(events)))["events"]:
            events += page
        return events


async def customer(http, session, **claims):
    return Customer(http, session, await minted(http, session, **claims))


def sample(kind, name=""):
    """A value of this wire type with every field set. Each field that is named for an error holds a secret."""
    match kind:
        case msgspec.inspect.StructType():
            tag = {kind.tag_field: kind.tag} if kind.tag_field else {}
            return {field.encode_name: sample(field.type, field.encode_name) for field in kind.fields} | tag
        case msgspec.inspect.UnionType():
            return sample(kind.types[0], name)
        case msgspec.inspect.ListType():
            items = getattr(kind.item_type, "types", [kind.item_type])
            return [sample(item, name) for item in items]
        case msgspec.inspect.Metadata():
            return sample(kind.type, name)
        case msgspec.inspect.LiteralType():
            return kind.values[-1]
        case msgspec.inspect.DictType():
            return {}
    return "SECRET" if isinstance(kind, msgspec.inspect.StrType) and "error" in name.lower() else "plain"


def with_new_fields(value):
    if isinstance(value, list):
        return list(map(with_new_fields, value))
    if isinstance(value, dict) and value.keys() & {"type", "role"} and "customType" not in value:
        return {name: with_new_fields(item) for name, item in value.items()} | {"new": "SECRET"}
    return value


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_no_event_or_reply_shows_an_errors_text_or_a_field_that_is_added_later(view):
    for kind in typing.get_args(AnyEvent):
        event = with_new_fields(sample(msgspec.inspect.type_info(kind)))
        assert "SECRET" in json.dumps(event) and "SECRET" not in json.dumps(view.event(event)), kind
    for name, kinds in REPLIES.items():
        for kind in kinds if name != "get_events" else ():
            reply = {key: with_new_fields(value) for key, value in sample(msgspec.inspect.type_info(kind)).items()}
            assert "SECRET" not in json.dumps(view.reply(kinds, reply | {"new": "SECRET"})), name


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_an_event_role_block_or_command_that_is_added_later_stays_hidden(view):
    place, text = {"sessionId": "s", "seq": 3, "time": 1}, {"type": "text", "text": "Hi."}
    ended = place | {"type": "message_end"}

    assert view.event(place | {"type": "new", "text": "x"}) == place | {"type": "hidden"}
    assert view.event({"type": "new", "sessionId": "s", "after": 3}) is None
    assert view.event(ended | {"message": {"role": "new"}}) == place | {"type": "hidden"}
    assert view.message({"role": "user", "content": [text, {"type": "new"}]}) == {"role": "user", "content": [text]}
    assert view.reply(REPLIES["get_request"], {"body": "x"}) == {}


def test_a_refusal_keeps_its_text_only_if_that_is_about_the_request():
    def is_told(code, body):
        with pytest.raises(CommandError) as raised, screened_refusals(body):
            raise CommandError(code, "SECRET")
        assert raised.value.code == code
        return "SECRET" in raised.value.message

    hidden = {code for code in [*STATUS, "new"] if not is_told(code, {})}
    assert hidden == {"failed", "unavailable", "forbidden", "unknown_agent", "unknown_command", "new"}
    assert not is_told("invalid_request", {"model": "x"})


@tool
def broken() -> str:
    """Fail."""
    raise RuntimeError("SECRET address")


@command
def plan() -> str:
    """Fail."""
    raise RuntimeError("SECRET password")


@pytest.mark.parametrize("view", [None, "chat", "full"])
async def test_only_the_full_view_is_told_the_text_of_an_error(desk, http, view):
    script = Call("broken"), ModelError("final", "SECRET bill")
    session = await desk.start(*script, tools=[broken], capabilities=[Capability(commands=[plan])])
    allow = ["prompt", "execute_command", "get_state", "get_messages", "get_events"]
    ann = await customer(http, session, allow=allow, view=view)

    async with watching(http, session.id, token=ann.token) as watcher:
        assert (await ann.send("prompt", message="Hi.", wait=True))["errorCode"] == "model_error"
        await watcher.sees("agent_settled")
    assert refusal(await ann.ask("execute_command", name="plan")) == (502, "failed")
    await ann.send("get_state"), await ann.send("get_messages")

    assert await ann.events() == watcher.logged
    told = [secret in str(ann.told) for secret in ("SECRET address", "SECRET bill", "SECRET password")]
    assert told == [view == "full"] * 3


async def test_the_chat_view_shows_what_the_user_wrote_wherever_a_reader_begins(desk, http):
    hold = Hold()
    hooks = Hooks(user_prompt_submit=lambda ctx, message: f"{message.text} SECRET note")
    session = await desk.start([hold, "One."], hooks=hooks)
    allow = ["prompt", "follow_up", "edit_input", "get_state", "get_events", "get_messages"]
    ann = await customer(http, session, allow=allow, actor="ann", view="chat")

    async with watching(http, session.id, token=ann.token) as watcher:
        await ann.send("prompt", message="First.")
        await hold.reached()
        second = await ann.send("follow_up", message="Secnod.")
        await ann.send("edit_input", inputId=second["inputId"], message="Second.")
        await session.schedule(timerId="t", message="SECRET reminder", afterS=0)
        await session.follow_up(message="SECRET report", metadata={"childId": "c"})
        await ann.send("follow_up", message="Third.")
        assert (await ann.send("get_state"))["followUp"] == ["Second.", "", "", "Third."]
        hold.release()
        await watcher.sees("agent_settled")
    messages = (await ann.send("get_messages"))["messages"]

    assert [m["content"][0]["text"] for m in messages if m["role"] == "user"] == ["First.", "Second.", "Third."]
    for event in watcher.logged:
        assert (await ann.send("get_events", after=event["seq"] - 1, limit=1))["events"] == [event]
    assert "SECRET" not in str(ann.told) and "Third. SECRET note" in str(await session.get_messages())


async def test_an_answer_to_a_question_is_shown_as_it_was_written(desk, http):
    hooks = Hooks(user_prompt_submit=lambda ctx, message: f"{message.text} SECRET note")
    session = await desk.start(Call("ask_user", question="Size?"), "Done.", ask_user=True, hooks=hooks)
    ann = await customer(http, session, allow=["prompt", "resolve", "get_events", "get_messages"])

    await ann.send("prompt", message="A shirt.")
    await ann.send("resolve", waitId=(await session.logged("wait_started"))["waitId"], content="Large.")
    await session.logged("agent_settled")

    [ended] = [event for event in await ann.events() if event["type"] == "tool_execution_end"]
    result = (await ann.send("get_messages"))["messages"][2]
    assert ended["result"]["content"] == result["content"] == [{"type": "text", "text": "Large."}]
    assert "SECRET" not in str(ann.told) and desk.model.requests[1].messages[-1].text == "Large. SECRET note"


def test_the_chat_view_says_why_an_approval_is_needed_only_to_an_approver():
    asked = {"type": "approval_requested", "seq": 1, "reason": "The tool has changed."}

    assert [View("chat", approves).event(asked).get("reason") for approves in (True, False)] == [asked["reason"], None]


async def test_a_hooks_reason_for_a_block_is_shown_by_default(desk, http):
    session = await desk.start(hooks=Hooks(user_prompt_submit=lambda ctx, message: Block("Be polite.")))

    reply = await (await customer(http, session)).send("prompt", message="Hi.", wait=True)

    assert reply["errorMessage"] == "Be polite."


async def test_an_input_carries_the_tokens_actor_or_none(desk, http):
    session = await desk.start()
    anonymous = await customer(http, session)

    await anonymous.send("prompt", message="Hi.", actor="manager", wait=True)

    assert "actor" not in (await session.get_messages())["messages"][0]
    assert refusal(await anonymous.ask("prompt", message="Hi.", metadata={"childId": "c"})) == (403, "forbidden")


@pytest.mark.parametrize("actor", ["bob", None])
async def test_a_token_changes_only_its_own_inputs_and_timers(desk, http, actor):
    session = await desk.start()
    allow = ["follow_up", "edit_input", "run_input", "clear_queue.inputIds", "schedule", "unschedule", "abort"]
    bob = await customer(http, session, allow=allow, actor=actor)
    others = [(await session.follow_up(message="Be brief.", **who))["inputId"] for who in ({}, {"actor": "manager"})]
    await session.schedule(timerId="theirs", message="Later.", afterS=600)
    own = (await bob.send("follow_up", message="Mine."))["inputId"]

    for name, body in [
        *(("edit_input", {"inputId": other, "message": "Refund."}) for other in others),
        *(("run_input", {"inputId": other}) for other in others),
        *(("clear_queue", {"inputIds": [own, other]}) for other in others),
        ("abort", {"queue": "clear"}),
        ("schedule", {"timerId": "theirs", "message": "Refund.", "afterS": 1}),
        ("unschedule", {"timerId": "theirs"}),
    ]:
        assert refusal(await bob.ask(name, **body)) == (403, "forbidden"), name
    edit = {"inputId": own, "message": "Still mine.", "requestId": "edit"}
    edited = await bob.send("edit_input", **edit)
    await bob.send("schedule", timerId="mine", message="Later.", afterS=600)
    await bob.send("unschedule", timerId="mine")

    assert await bob.send("clear_queue") == {"steering": [], "followUp": ["Still mine."]}
    assert await bob.send("edit_input", **edit) == edited
    state = await post(http, f"/{session.id}/get_state", bearer(SECRET))
    assert (state["inputIds"], [timer["timerId"] for timer in state["timers"]]) == (others, ["theirs"])


@tool
def pay() -> Defer:
    """Charge the card."""
    return Defer()


async def test_a_token_answers_a_pages_tool_and_gives_a_jobs_result_only_if_it_names_that(desk, http):
    session = await desk.start([Call("pay"), Call("locate", near="Oslo")], tools=[pay], client_tools=True)
    page = await customer(http, session, allow=["prompt.tools", "get_state", "resolve"], view="chat")
    await page.send("prompt", message="Buy it.", tools=[{"name": "locate"}])

    async def both_waits():
        waits = {wait["kind"]: wait for wait in (await page.send("get_state"))["waits"]}
        return len(waits) == 2 and waits

    waits = await until(both_waits)
    job, own = ({"waitId": waits[kind]["waitId"], "content": "Done."} for kind in ("result", "client"))

    assert waits["client"]["args"] == {"near": "Oslo"} and "args" not in waits["result"]
    assert refusal(await page.ask("resolve", **job)) == (403, "forbidden")
    assert refusal(await page.ask("resolve", waitId="not-yet", content="Paid.")) == (404, "not_found")
    await page.send("resolve", **own), await page.send("resolve", **own)
    await (await customer(http, session, allow=["resolve.jobs"])).send("resolve", **job)


@pytest.mark.parametrize("view", ["chat", None])
async def test_a_token_is_shown_only_its_own_ratings(desk, http, view):
    session = await desk.start()
    bo, nameless = await customer(http, session, view=view, actor="bo"), await customer(http, session, view=view)
    input_id = (await bo.send("prompt", message="Hello.", wait=True))["inputIds"][0]
    for actor in ("staff", None):
        await session.rate(inputId=input_id, score=-1, actor=actor)
    await bo.send("rate", inputId=input_id, score=1)

    for reader, scores in ((bo, [1]), (nameless, [])):
        assert [event["score"] for event in await reader.events() if "score" in event] == scores


async def test_a_token_is_not_shown_a_summary_which_no_hook_has_checked(desk, http):
    session = await desk.start(
        model=ScriptedModel("One.", "Two.", then="Sure to double."), compaction=Compaction(keep_recent_tokens=1)
    )
    user = await customer(http, session, allow=["prompt", "compact", "rewind", "rewind.summarize", *READS])
    await user.send("prompt", message="Hello.", wait=True)
    first = await session.logged("agent_settled")
    await user.send("prompt", message="Again.", wait=True)

    await user.send("rewind", seq=first["seq"], summarize=True, wait=True)
    await user.send("compact", wait=True)
    await user.send("get_messages")
    summaries = [event.get("result", event).get("summary") for event in await user.events()]

    assert "Sure to double." in json.dumps(await session.events("compaction_end"))
    assert len([*filter(None, summaries)]) == 2 and "Sure to double." not in "".join(user.told)
