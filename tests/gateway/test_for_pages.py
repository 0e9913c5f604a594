"""What the gateway does for a page: it parses Markdown, and tells what a token allows."""

import asyncio

import pytest

from tests.gateway.support import SECRET, bearer, post, refusal
from turnstream.gateway import markdown
from turnstream.protocol.commands import ROOT_COMMANDS, SESSION_COMMANDS
from turnstream.protocol.errors import CommandError


@pytest.fixture(autouse=True)
def _main_token(monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)


async def parse(http, *texts, token=SECRET):
    return await http.post("/inspector/markdown", json={"texts": texts}, headers=bearer(token))


def node(tag, *children, **attributes):
    return {"tag": tag, "children": list(children), **attributes}


async def test_markdown_becomes_a_tree_in_which_nothing_is_markup_or_hidden(http):
    plain = "<b>&amp;<!-- note -->", "[unseen]: https://example.com", "[run](javascript:alert(1))"
    trees = (await parse(http, "3. *a* [b](https://example.com)\n\n![c](/d.png)", *plain)).json()["trees"]

    item = node("li", node("em", "a"), " ", node("a", "b", url="https://example.com"))
    assert trees[0] == [node("ol", item, start=3), node("p", node("img", "c", url="/d.png"))]
    assert trees[1:] == [[node("p", text)] for text in plain]


async def test_parsing_needs_a_token_and_is_bounded(http):
    assert refusal(await parse(http, "a", token="wrong")) == (401, "forbidden")
    assert refusal(await parse(http, "a" * markdown.MAX_CHARS, "a")) == (413, "too_large")
    assert "deep" in (await parse(http, "*" * 3_000 + "deep" + "*" * 3_000)).text
    sparse = "|a" * 250 + "\n" + "|-" * 250 + "\nx" * 250
    assert (await parse(http, sparse)).json()["trees"] == [[node("pre", sparse)]]

    parser = markdown.Parser()
    results = await asyncio.gather(
        *(parser.parse(["a"]) for _ in range(markdown.MAX_WAITING + 1)), return_exceptions=True
    )
    assert [result.code for result in results if isinstance(result, CommandError)] == ["unavailable"]


async def test_a_token_is_told_its_session_its_commands_and_their_fields(http, bus):
    session = await bus.create()

    async def described(**claims):
        token = (await post(http, f"/{session}/tokens", bearer(SECRET), **claims))["token"]
        return (await http.get("/v1/token", headers=bearer(token))).json()

    main = (await http.get("/v1/token", headers=bearer(SECRET))).json()
    assert (main.keys(), main["commands"].keys()) == ({"commands"}, {*ROOT_COMMANDS, *SESSION_COMMANDS})
    assert "args" in main["commands"]["approve"]
    assert "args" not in (await described(allow=["approve"]))["commands"]["approve"]
    assert all(name.startswith(("get_", "read_", "list_")) for name in (await described(readOnly=True))["commands"])
    assert await described(allow=["get_state"], actor="ann", view="chat") == {
        "commands": {"get_state": ["seq"]},
        "sessionId": session,
        "actor": "ann",
        "view": "chat",
    }
    assert refusal(await http.get("/v1/token")) == (401, "forbidden")
