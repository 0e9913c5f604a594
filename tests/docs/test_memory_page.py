"""The program of docs/memory.md."""

from tests.support.pages import snippets


def test_the_next_session_is_shown_what_the_first_remembered(capfd):
    [program] = snippets("docs/memory.md", "python")
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out == "True\nb'Wants euros.'\n"
