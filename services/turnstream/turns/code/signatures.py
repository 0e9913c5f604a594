"""An agent's tools as the Python functions that a script calls."""

import builtins
import keyword
import re
from collections.abc import Iterable
from typing import Any

from turnstream.protocol.tools import Tool
from turnstream.protocol.wire import JsonObject

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MAX_DEPTH = 3
_MAX_CHARS = 600


def function_names(tool_names: Iterable[str]) -> dict[str, str]:
    """The tool that each function calls. A name that Python cannot use, or uses itself, is changed."""
    names = sorted(tool_names)
    functions = {name: name for name in names if _is_free(name)}
    for name in names:
        if not _is_free(name):
            function = re.sub(r"\W|^(?=\d)", "_", name)
            while function in functions or not _is_free(function):
                function += "_"
            functions[function] = name
    return functions


def _is_free(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not hasattr(builtins, name)


def signature(function: str, tool: Tool) -> str:
    schema = tool.spec.schema
    required = _list(schema.get("required"))
    parameters = [
        f"{name}: {_type(inner, schema)}{'' if name in required else ' = ...'}"
        for name, inner in _dict(schema.get("properties")).items()
    ]
    returns = f" -> {_type(tool.returns, tool.returns)}" if tool.returns else ""
    return f"async def {function}({', '.join(['*', *parameters]) if parameters else ''}){returns}"


def _type(schema: object, root: JsonObject, depth: int = 0) -> str:
    """A server may send any schema, so whatever is odd, deep or long is `Any`."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return "Any"
    if isinstance(reference := schema.get("$ref"), str):
        schema = _dict(_dict(root.get("$defs")).get(reference.rpartition("/")[2]))

    def inner(part: object) -> str:
        return _type(part, root, depth + 1)

    kind = schema.get("type")
    if values := _list(schema.get("enum")):
        text = f"Literal[{', '.join(map(repr, values))}]"
    elif choices := _list(schema.get("anyOf") or schema.get("oneOf")) or [
        schema | {"type": one} for one in _list(kind)
    ]:
        text = " | ".join(dict.fromkeys(map(inner, choices[:8])))
    elif kind == "array":
        text = f"list[{inner(schema.get('items'))}]"
    elif kind == "object":
        fields = list(_dict(schema.get("properties")).items())
        shown = ", ".join(f"{name!r}: {inner(part)}" for name, part in fields) if len(fields) <= 20 else ""
        text = f"{{{shown}}}" if shown else "dict"
    else:
        text = _TYPES.get(str(kind), "Any")
    return text if len(text) <= _MAX_CHARS else "Any"


def _dict(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
