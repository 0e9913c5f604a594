"""The six file tools as a model is offered them. Their words never vary, since they begin every request."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache

from turnstream.agents.calling.starting import confirm_start
from turnstream.agents.files import changing, reading, searching
from turnstream.agents.files.access import HasFileAccess
from turnstream.agents.tools.common import GuardedTool
from turnstream.agents.tools.results import as_reply, error_reply
from turnstream.agents.tools.schemas import Schema
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import Content
from turnstream.protocol.tools import Tool, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject

INSTRUCTIONS = (
    "You have files. The user's are in /uploads. Write those that the user is to get in /outputs. "
    "/results has each tool result whole, and /history has this whole conversation, even what a summary has replaced."
)

_TEXT: JsonObject = {"type": "string"}
_PLACE: JsonObject = {"type": "integer", "minimum": 0}


class _FileTool(GuardedTool):
    """A tool that has its function's name, and passes its arguments on to that function."""

    def __init__(
        self,
        function: Callable[..., Awaitable[str | list[Content]]],
        description: str,
        required: Mapping[str, JsonObject],
        optional: Mapping[str, JsonObject] = {},
    ) -> None:
        properties = {**required, **optional}
        # An argument that was ignored, such as `append` or `replace_all`, would make the call do something else.
        schema = {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}
        self.spec = ToolSpec(name=function.__name__, description=description, schema=schema)
        self._schema, self._function, self._optional = Schema(schema, known_sound=True), function, optional

    async def check(self, args: JsonObject) -> str | None:
        return await super().check(self._given(args))

    def _given(self, args: JsonObject) -> JsonObject:
        """Models send null for an argument that they mean to leave out, and may send 10 as 10.0."""
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in args.items()
            if value is not None or name not in self._optional
        }

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        assert isinstance(ctx, HasFileAccess)
        await confirm_start(ctx)
        try:
            return as_reply(ToolReply(content=await self._function(ctx._file_access(), **self._given(args))))
        except CommandError as error:
            return error_reply(error.message)


@cache
def file_tools() -> Mapping[str, Tool]:
    tools = [
        _FileTool(
            reading.list_files,
            "List the files in a folder and in those within it.",
            {},
            {"path": _TEXT, "offset": _PLACE | {"description": "How many entries to skip."}},
        ),
        _FileTool(
            reading.read_file,
            "Read a text, PDF or office file a part at a time, or look at a picture.",
            {"path": _TEXT},
            {
                "offset": _PLACE | {"description": "The byte to begin at, as an earlier result gave it. Not a line."},
                "limit": _PLACE | {"description": "The most bytes to read. Leave it out for a full part."},
            },
        ),
        _FileTool(
            searching.search_files,
            "Find a text, in upper or lower case, in a file or a folder. Each match has an offset for read_file.",
            {
                "text": _TEXT
                | {"minLength": 1, "maxLength": searching.MAX_TEXT_CHARS, "description": "Plain text, not a pattern."}
            },
            {"path": _TEXT, "offset": _PLACE | {"description": "How many matches to skip."}},
        ),
        _FileTool(changing.write_file, "Write a text file, or replace it whole.", {"path": _TEXT, "text": _TEXT}),
        _FileTool(
            changing.edit_file,
            "Replace the one place in a file that has exactly the text `old`. Several edits are made in order.",
            {"path": _TEXT, "old": _TEXT | {"minLength": 1}, "new": _TEXT},
        ),
        _FileTool(changing.delete_file, "Delete a file.", {"path": _TEXT}),
    ]
    return {tool.spec.name: tool for tool in tools}
