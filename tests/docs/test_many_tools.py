"""The programs of docs/many-tools.md."""

from types import SimpleNamespace

from tests.support.pages import snippets

SERVER, SIGN_IN, SEARCH = snippets("docs/many-tools.md", "python")


def test_the_model_calls_the_tool_of_the_server(capfd):
    exec(SERVER, {"__name__": "__main__"})

    assert capfd.readouterr().out.endswith("The weather__forecast tool returned: Rain in Oslo\n")


def test_the_model_is_offered_a_tool_once_it_has_found_it(capfd):
    exec(SEARCH, {"__name__": "__main__"})

    assert capfd.readouterr().out == "['search_tools']\n['search_tools', 'forecast']\n"


def test_only_a_user_with_a_token_is_signed_in():
    exec(SIGN_IN, page := {})

    assert page["sign_in"](SimpleNamespace(metadata={"user": "ada"})) == {"Authorization": "Bearer token-of-ada-1815"}
    assert page["sign_in"](SimpleNamespace(metadata={"user": "bob"})) is None
