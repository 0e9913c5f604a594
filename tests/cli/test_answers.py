"""What the terminal shows beside an answer's text."""

from msgspec.structs import replace

from tests.providers.helpers import answer
from turnstream.cli.output.terminal import Screen
from turnstream.cli.output.transcript import Transcript
from turnstream.protocol.messages import Citation, ProviderStep, TextContent


def test_commentary_steps_sources_and_a_cut_each_have_a_line(capsys):
    said = answer(TextContent(text="I look.", commentary=True), TextContent(text="At", citations=[Citation(title="W")]))
    steps = [ProviderStep(name="web_search", data={})]
    Transcript(Screen()).show_message(replace(said, provider_steps=steps, stop_reason="length"))

    assert capsys.readouterr().out.splitlines() == [
        "I look.",
        "At",
        "[The provider ran web_search.]",
        "[Source: W]",
        "[Cut off at the model's token limit.]",
    ]
