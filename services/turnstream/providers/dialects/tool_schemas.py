"""A tool's JSON Schema as vendors take it. The tool still checks its arguments against the schema that it declared."""

from typing import Any

from cachetools import LRUCache

from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import JsonObject, encode

_REFUSED_AT_TOP = frozenset({"oneOf", "anyOf", "allOf", "enum", "not", "$ref"})
_HOLD_SCHEMAS = frozenset({"items", "prefixItems", "additionalProperties", "oneOf", "anyOf", "allOf"})
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})

# A client tool's schema may come from any browser. These keep the work, and the result, in proportion to its size.
_MAX_DEPTH = 12
_MAX_REPEATED_BYTES = 2_000

# Every request repeats its tools. An entry keeps the declared schema alive, so that no other object can take its id.
_sendable: LRUCache[int, tuple[JsonObject, JsonObject]] = LRUCache(1_024)


def object_schema(tool: ToolSpec) -> JsonObject:
    """The schema with one plain object at the top, and with `items` on every array. Do not change the result."""
    if not (known := _sendable.get(id(tool.schema))):
        known = _sendable[id(tool.schema)] = (tool.schema, _with_items(_plain_object(tool.schema)))
    return known[1]


class _Parameters:
    """The parameters that a schema names, itself or through its references, alternatives and parts."""

    def __init__(self, schema: JsonObject, root: JsonObject, followed: set[str], depth: int = 0) -> None:
        self.forms = {name: [form] for name, form in _typed(schema.get("properties"), dict).items()}
        self.required = [name for name in _typed(schema.get("required"), list) if isinstance(name, str)]
        self.notes: list[str] = []

        def read(schemas: object) -> list[_Parameters]:
            within_reach = _typed(schemas, list) if depth < _MAX_DEPTH else []
            return [_Parameters(one, root, followed, depth + 1) for one in within_reach if isinstance(one, dict)]

        for part in read([_target(schema.get("$ref"), root, followed)]) + read(schema.get("allOf")):
            self._add_part(part)
        for keyword in ("anyOf", "oneOf"):
            if alternatives := read(schema.get(keyword)):
                self._add_alternatives(alternatives)

    def _add_part(self, part: "_Parameters") -> None:
        for name, forms in part.forms.items():
            self._narrow(name, forms)
        self.required += part.required
        self.notes += part.notes

    def _add_alternatives(self, alternatives: list["_Parameters"]) -> None:
        gathered: dict[str, list[Any]] = {}
        for one in alternatives:
            for name, forms in one.forms.items():
                gathered.setdefault(name, []).extend(forms)
        for name, forms in gathered.items():
            self._narrow(name, forms)
        always = set.intersection(*(set(one.required) for one in alternatives))
        self.required += [name for name in alternatives[0].required if name in always]
        self.notes += [note for one in alternatives for note in one.notes]
        if len(sets := [names for one in alternatives if (names := one._described())]) > 1:
            self.notes.append(f"Give one of these sets of parameters: {' or '.join(f'({names})' for names in sets)}.")

    def _narrow(self, name: str, forms: list[Any]) -> None:
        """A parameter that is described twice has both descriptions."""
        known = _typed(self.forms[name][0], dict) if len(self.forms.get(name, ())) == 1 else {}
        if len(forms) > 1 and len(encode(known)) * (len(forms) - 1) > _MAX_REPEATED_BYTES:
            known = {}
        self.forms[name] = _distinct([known | _typed(form, dict) for form in forms])

    def _described(self) -> str:
        names, required = [], set(self.required)
        for name in dict.fromkeys([*self.required, *self.forms]):
            form = _typed(self.forms.get(name, [{}])[0], dict)
            fixed = f" = {form['const']}" if "const" in form else ""
            names.append(f"{name}{fixed}" if name in required else f"optional {name}{fixed}")
        return ", ".join(names)


def _plain_object(schema: JsonObject) -> JsonObject:
    plain: JsonObject = {"properties": {}} | {name: schema[name] for name in schema if name not in _REFUSED_AT_TOP}
    if schema.keys() & _REFUSED_AT_TOP:
        found = _Parameters(schema, schema, set())
        plain["properties"] = {name: _any_of(forms) for name, forms in found.forms.items()}
        if found.required:
            plain["required"] = list(dict.fromkeys(found.required))
        if found.notes:
            plain["description"] = " ".join([_typed(schema.get("description"), str), *found.notes]).strip()
    return plain | {"type": "object"}


def _target(reference: object, root: JsonObject, followed: set[str]) -> object:
    """What a reference within the schema points to. Each is followed once, since references may form a loop."""
    if not isinstance(reference, str) or not reference.startswith("#/") or reference in followed:
        return None
    followed.add(reference)
    found: object = root
    for step in reference.split("/")[1:]:
        found = _typed(found, dict).get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _with_items(schema: Any) -> Any:
    """OpenAI refuses an array with no `items`, which is how a tuple or a list of anything is often described."""
    if isinstance(schema, list):
        return [_with_items(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    fixed = dict(schema)
    for keyword in schema.keys() & _HOLD_SCHEMAS:
        fixed[keyword] = _with_items(schema[keyword])
    for keyword in schema.keys() & _HOLD_NAMED_SCHEMAS:
        fixed[keyword] = {name: _with_items(one) for name, one in _typed(schema[keyword], dict).items()}
    if isinstance(fixed.get("items"), list):  # This is how drafts before 2020 describe a tuple.
        fixed["prefixItems"] = fixed.pop("items")
    types = fixed.get("type")
    if (types == "array" or "array" in _typed(types, list)) and not isinstance(fixed.get("items"), dict):
        items = _any_of(_typed(fixed.get("prefixItems"), list) or [{}])
        # Without the limit, each tuple within a tuple would double the size.
        fixed["items"] = items if len(encode(items)) <= _MAX_REPEATED_BYTES else {}
    return fixed


def _any_of(schemas: list[Any]) -> Any:
    distinct = _distinct(schemas)
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _distinct(schemas: list[Any]) -> list[Any]:
    return list({encode(schema, order="sorted"): schema for schema in schemas}.values()) if schemas[1:] else schemas


def _typed(value: object, kind: type[Any]) -> Any:
    """The value, or an empty one if it is of another type. A schema may come from any server."""
    return value if isinstance(value, kind) else kind()
