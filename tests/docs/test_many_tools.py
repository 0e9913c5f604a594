"""The programs of docs/many-tools.md."""

from tests.support.pages import snippets

SEARCH, SIGN_IN = snippets("docs/many-tools.md", "python")


def test_the_model_is_offered_a_tool_once_it_has_found_it(capfd):
    exec(SEARCH, {"__name__": "__main__"})

    assert capfd.readouterr().out == "['search_tools']\n['search_tools', 'forecast']\n"


def test_each_user_is_told_their_own_balance(capfd):
    exec(SIGN_IN, {"__name__": "__main__"})

    assert [line.partition("returned: ")[2] for line in capfd.readouterr().out.splitlines()] == ["120", "7"]
