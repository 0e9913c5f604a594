"""Tools that run nothing: a call only begins a wait, for a person, a caller or a sub-agent."""

from turnstream.agents.tools.common import GuardedTool
from turnstream.agents.tools.schemas import Schema
from turnstream.protocol.commands import ClientTool
from turnstream.protocol.events import WaitKind
from turnstream.protocol.tools import Defer, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject

ASK_USER = "ask_user"

_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")


class WaitingTool(GuardedTool):
    """`checked` is the schema that arguments must fit, if it is not the one that the model is shown."""

    def __init__(
        self, spec: ToolSpec, kind: WaitKind, *, timeout_s: float | None = None, checked: JsonObject | None = None
    ) -> None:
        self.spec, self.wait_kind = spec, kind
        self._defer = Defer(timeout_s=timeout_s)
        self._schema = Schema(spec.schema) if checked is None else Schema(checked, known_sound=True)

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        return ToolReply(content="", defer=self._defer)


def ask_user_tool() -> WaitingTool:
    properties = {
        "question": {"type": "string", "minLength": 1},
        "options": {"type": "array", "items": {"type": "string"}, "description": "Answers to choose from."},
    }
    spec = ToolSpec(
        name=ASK_USER,
        description="Ask the user a question, and wait for the answer.",
        schema={"type": "object", "properties": properties, "required": ["question"]},
    )
    return WaitingTool(spec, "question")


def subagent_tool(name: str, description: str, *, takes_files: bool = False) -> WaitingTool:
    properties: JsonObject = {
        "task": {"type": "string", "pattern": r"\S", "description": "All that it needs to know: it sees nothing else."},
        "background": {"type": "boolean", "description": "Go on at once, and get its answer in a later message."},
    }
    if takes_files:
        about = "The paths of files or folders to copy to it. What it writes in its /outputs comes back to you."
        properties["files"] = {"type": "array", "items": {"type": "string"}, "description": about}
    spec = ToolSpec(
        name=name,
        description=description or f"Hand a task to the agent {name}.",
        schema={"type": "object", "properties": properties, "required": ["task"]},
    )
    return WaitingTool(spec, "agent")


def client_tool(offered: ClientTool) -> WaitingTool:
    spec = ToolSpec(name=offered.name, description=offered.description, schema={"type": "object"} | offered.schema)
    return WaitingTool(spec, "client", checked=_top_level(offered.schema))


def _top_level(schema: JsonObject) -> JsonObject:
    """The required names and the plain types. The rest of a caller's schema could be written to stall the worker."""
    properties, required = schema.get("properties"), schema.get("required")
    types = {
        name: {"type": inner["type"]}
        for name, inner in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(inner, dict) and inner.get("type") in _JSON_TYPES
    }
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    return {"type": "object", "properties": types, "required": sorted(names)}
