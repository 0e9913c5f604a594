"""The offline `demo` model: a few fixed rules that show the whole flow with no key and no network."""

import asyncio
import re
from itertools import takewhile

from turnstream.protocol.messages import ToolResultMessage
from turnstream.protocol.wire import JsonObject, clip
from turnstream.providers.draft import Draft, token_usage
from turnstream.providers.provider import LocalModel
from turnstream.providers.request import ModelRequest

LABEL = "[demo: not a language model]"
WORD_DELAY_S = 0.01

_CALL = re.compile(r"\bcall ([\w-]+)\s*(\{.*\})?\s*$", re.DOTALL)
_NUMBER = r"(?<![\w.])(-?\d{1,15})(?!\.?\d)"
_SUM = re.compile(rf"{_NUMBER} ?(?:\+|plus) ?{_NUMBER}|\badd {_NUMBER} (?:and|to) {_NUMBER}", re.IGNORECASE)
_READ_CHARS = 20_000


class DemoModel(LocalModel):
    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        reply = _reply(request)
        if isinstance(reply, str):
            for word in re.findall(r"\S+\s*", f"{LABEL} {reply}"):
                await draft.say(word)
                await asyncio.sleep(WORD_DELAY_S)
        else:
            await draft.call(*reply, id=f"demo_{len(request.messages)}")
        read_chars = len(request.system) + sum(len(message.text) for message in request.messages)
        draft.usage = token_usage(input=read_chars // 4 + 1, output=draft._writer.progress // 4 + 1)


def _reply(request: ModelRequest) -> str | tuple[str, JsonObject | str]:
    """What to say, or a tool's name and arguments."""
    results = [*takewhile(lambda message: message.role == "toolResult", reversed(request.messages))]
    if results:
        return " ".join(_report(result) for result in reversed(results) if isinstance(result, ToolResultMessage))
    said = request.messages[-1].text
    offered = [tool.name for tool in request.tools]
    if not offered and "summar" in (request.system + said).lower():
        return "There was an earlier conversation. This model cannot summarise it, so its content is left out."
    if call := _CALL.search(said[:_READ_CHARS]):
        if call[1] in offered:
            return call[1], call[2] or "{}"
        if call[2]:
            return f"There is no tool named {call[1]}. The tools are: {', '.join(offered) or 'none'}."
    if "add" in offered and (terms := _SUM.search(said[:_READ_CHARS])):
        a, b = (int(term) for term in terms.groups() if term)
        return "add", {"a": a, "b": b}
    hint = ' Ask "What is 2 + 3?" to see a tool call.' if "add" in offered else ""
    return f"Hello! I follow a few fixed rules.{hint} For real answers, name a model such as anthropic/ID or ollama/ID."


def _report(result: ToolResultMessage) -> str:
    verb = "failed with" if result.is_error else "returned"
    return f"The {result.tool_name} tool {verb}: {clip(result.text, 400)}"
