"""The snippets of docs/front-ends.md, in order, on one chat."""

import asyncio
import subprocess

import pytest

from tests.gateway.front_ends.clients import HERE
from tests.gateway.front_ends.site import heard
from tests.gateway.test_page import shell
from tests.support.pages import snippets

pytestmark = pytest.mark.slow

PAGE = "docs/front-ends.md"


async def test_the_snippets_talk_to_the_agent(node, http, model, capsys):
    def of(language):
        return [text.replace("http://127.0.0.1:8080", str(http.base_url)) for text in snippets(PAGE, language)]

    async def javascript(program):
        command = ["node", "--input-type=module", "--eval", f"const token = {names['token']!r};\n{program}"]
        return await asyncio.to_thread(subprocess.check_output, command, cwd=HERE, text=True, timeout=60)

    [curl], [mint, a2a], [ai_sdk, ag_ui], names = of("sh"), of("python"), of("js"), {}
    model.add("Five.", "Forty-two.", "Still five.")
    exec(mint, names)

    assert '"delta":"Five."' in await shell(curl)
    assert await javascript(f"{ai_sdk}\nconsole.log(options.messages.at(-1).parts.at(-1).text)") == "Five.\n"
    assert await javascript(ag_ui) == "Forty-two.\n"
    assert heard(model) == ["What is 2 + 3?", "Five.", "And 20 + 22?"]
    await asyncio.to_thread(exec, a2a, names)
    assert capsys.readouterr().out == "Still five.\n"
