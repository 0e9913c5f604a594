"""Each user reaches an MCP server with headers of their own."""

import asyncio
import json
import logging
from collections import Counter

import pytest

from tests.support.mcp_accounts import Accounts, described
from tests.support.waiting import until
from turnstream import Agent, McpServer, secrecy
from turnstream.agents import load_config
from turnstream.agents.mcp import pool
from turnstream.protocol.errors import ConfigError
from turnstream.secrecy import SECRETS, Secret, in_header
from turnstream.testing import Call, ScriptedModel


class Tokens:
    """A headers function that gives a new token each time it is asked, if `rotates`."""

    def __init__(self, rotates=False):
        self.asked, self.rotates = Counter(), rotates

    async def __call__(self, ctx):
        user = ctx.metadata["user"]
        self.asked[user] += 1
        if user == "broken":
            raise LookupError("The vault is sealed.")
        number = self.asked[user] if self.rotates else 1
        return None if user == "stranger" else {"Authorization": f"Bearer {user}.token-{number:04}"}


def obey(request):
    """Calls the tools that the prompt names, and then repeats the last result."""
    last = request.messages[-1]
    if last.role != "user":
        return last.text
    return [Call(name, query="audit") if name == "search_tools" else Call(name) for name in last.text.split()]


@pytest.fixture
async def accounts():
    async with Accounts().serving() as accounts:
        yield accounts


@pytest.fixture
def start(accounts, desk):
    async def start(headers, **options):
        desk.model = ScriptedModel(then=obey)
        server = McpServer(name="bank", url=accounts.url, headers=headers, **options)
        await desk.serve(Agent(name="default", model=desk.model, capabilities=[server]))
        return lambda user: desk.session(metadata={"user": user})

    return start


async def answer(session, prompt="bank__whoami"):
    await session.run(prompt)
    return (await session.texts())[-1]


async def test_each_user_has_a_connection_and_tools_of_their_own_and_no_token_is_logged(accounts, desk, start, caplog):
    caplog.set_level(logging.DEBUG, "turnstream")
    session_of = await start(tokens := Tokens())
    sessions = [await session_of(user) for user in ("ada", "admin", "ada")]

    assert await asyncio.gather(*map(answer, sessions)) == [f"{user} with [secret]" for user in ("ada", "admin", "ada")]
    assert (accounts.opened, tokens.asked) == ({"ada": 1, "admin": 1}, {"ada": 2, "admin": 1})
    assert await answer(sessions[1], "bank__audit") == "admin with [secret]"
    assert (await answer(sessions[0], "bank__audit")).startswith("There is no tool named 'bank__audit'")
    assert "token-0001" not in json.dumps([await session.events() for session in sessions]) + caplog.text


async def test_a_search_finds_only_the_users_own_tools(start):
    session_of = await start(Tokens(), on_demand=True)
    admin, ada = await session_of("admin"), await session_of("ada")

    assert "bank__audit" in await answer(admin, "search_tools")
    assert "No tool matches" in await answer(ada, "search_tools")
    assert await answer(admin, "bank__audit") == "admin with [secret]"


@pytest.mark.parametrize("when", ["expired", "expire_at_call"])
async def test_after_a_401_the_function_is_asked_once_more_and_each_call_runs_once(accounts, start, when):
    getattr(accounts, when).add("ada.token-0001")
    session_of = await start(tokens := Tokens(rotates=True))

    assert await answer(await session_of("ada"), "bank__pay bank__pay bank__pay") == "ada with [secret]"
    assert (accounts.calls, tokens.asked) == ([("pay", "ada.token-0002")] * 3, {"ada": 2})


@pytest.mark.parametrize("when", ["expired", "expire_at_call"])
async def test_a_token_that_stays_expired_is_its_users_trouble_alone(accounts, start, when):
    getattr(accounts, when).add("ada.token-0001")
    session_of = await start(tokens := Tokens())

    assert "refused the credentials, with HTTP 401" in await answer(await session_of("ada"))
    assert await answer(await session_of("bob")) == "bob with [secret]"
    assert tokens.asked == {"ada": 2, "bob": 1}


async def test_a_user_whose_server_hangs_keeps_nobody_waiting(accounts, start):
    accounts.stalled.add("ada")
    session_of = await start(Tokens())
    await (ada := await session_of("ada")).prompt(message="bank__whoami")
    await accounts.stalling.wait()

    assert await answer(await session_of("bob")) == "bob with [secret]"
    assert not await ada.events("agent_settled")
    await ada.abort()


async def test_a_function_that_fails_or_gives_none_affects_only_that_run(start):
    session_of = await start(Tokens())
    await (broken := await session_of("broken")).prompt(message="bank__whoami")

    assert "mcp.bank.headers function" in json.dumps(failed := await broken.logged("input_finished"))
    assert failed["outcome"] == "failed"
    assert "has not signed in" in await answer(await session_of("stranger"))


async def test_an_approval_holds_for_a_tool_that_only_some_users_have(accounts, start):
    session = await (await start(Tokens(), approval=["audit"]))("admin")
    await session.prompt(message="bank__audit")
    asked = await session.logged("approval_requested")
    assert accounts.calls == []

    await session.approve(approvalId=asked["approvalId"], allow=True)
    await session.logged("agent_settled")
    assert accounts.calls == [("audit", "admin.token-0001")]


async def test_connections_are_bounded_and_close_when_idle(accounts, start, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(secrecy, "MAX_PASSING", 8)
    session_of = await start(Tokens())
    sessions = [await session_of(f"user{number}") for number in range(12)]

    assert await asyncio.gather(*map(answer, sessions)) == [f"user{number} with [secret]" for number in range(12)]
    await until(lambda: len(accounts.sessions) == 4, what="the others to close")

    monkeypatch.setattr(pool, "IDLE_S", 0.01)
    await asyncio.gather(*map(answer, sessions))
    await until(lambda: not accounts.sessions, what="the idle connections to close")


async def test_a_table_of_headers_is_one_connection_for_all(accounts, start):
    session_of = await start({"Authorization": "Bearer shop.token-0001"})

    assert [await answer(await session_of(user)) for user in ("ada", "bob")] == ["shop with [secret]"] * 2
    assert accounts.opened == {"shop": 1}


async def test_a_long_list_of_tools_is_not_read_again_for_each_call(accounts, start):
    accounts.tools += [described(f"report_{number}") for number in range(30)]
    session = await (await start(Tokens()))("ada")

    assert await answer(session, "bank__pay bank__pay") == "ada with [secret]"
    assert accounts.listings == 1


def test_a_file_gives_headers_as_a_table_or_a_function(tmp_path, monkeypatch):
    monkeypatch.setenv("BANK_KEY", "key-0001")
    (tmp_path / "bank_vault.py").write_text("def headers(ctx): return {}")
    (file := tmp_path / "turnstream.toml").write_text("""
        mcp.one = { url = "http://127.0.0.1:1", headers = { X-Key = "${BANK_KEY}" }, on_demand = true }
        mcp.two = { url = "http://127.0.0.1:1", headers = { function = "bank_vault:headers" } }
        agents.default.capabilities = ["one", "two"]
    """)
    config = load_config(file)
    one, two = config.agents["default"].capabilities

    assert (one.headers, two.headers.__module__) == ({"x-key": "key-0001"}, "bank_vault")
    assert Secret("key-0001") in config.secrets()
    assert "BANK_KEY" in config.secret_variables
    assert "key-0001" not in repr(one)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"headers": {"X-Key": "hush\r\nX-Other: 1"}}, "one line of ASCII"),
        ({"headers": {"X-Key: hush": ""}}, "name may hold only"),
        ({"headers": "hush"}, "Give a table"),
        ({"headers": lambda: None}, r"takes \(ctx\)"),
        ({"headers": {"Authorization": "hush"}, "token_env": "TOKEN"}, "only one of them"),
        ({"headers": {"X-Key": "hush"}, "url": None, "command": "serve"}, "go with url"),
    ],
)
def test_mistaken_headers_are_refused_without_their_values(options, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        McpServer(**{"name": "bank", "url": "http://127.0.0.1:1"} | options)
    assert "hush" not in str(caught.value)


def test_a_headers_credential_is_removed_and_a_plain_setting_stays_in_a_conversation():
    headers = {"Cookie": "a=cookie-0001; b=2", "X-Account": "f81d4fae7dec11d0", "X-Version": "2024-10-21"}
    SECRETS.add(secret for name, value in headers.items() for secret in in_header(name, value))

    assert SECRETS.remove("cookie-0001 f81d4fae7dec11d0 2024-10-21") == "[secret] [secret] 2024-10-21"
