import jsonschema
import pytest
from pydantic import TypeAdapter

from turnstream.protocol.tools import ToolSpec
from turnstream.providers.dialects.tool_schemas import object_schema

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def sent(schema):
    before = repr(schema)
    result = object_schema(ToolSpec(name="t", description="", schema=schema))
    assert repr(schema) == before
    return result


def needs(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_alternatives_become_one_object_that_says_which_parameters_go_together(keyword):
    link = needs(kind={"const": "link"}, url=TEXT)
    schema = {keyword: [needs(kind={"const": "note"}, body=TEXT), {"$ref": "#/$defs/link"}], "$defs": {"link": link}}
    assert sent(schema) == {
        "type": "object",
        "properties": {"kind": {"anyOf": [{"const": "note"}, {"const": "link"}]}, "body": TEXT, "url": TEXT},
        "required": ["kind"],
        "description": "Give one of these sets of parameters: (kind = note, body) or (kind = link, url).",
        "$defs": {"link": link},
    }


def test_the_parts_of_an_all_of_are_all_required():
    schema = {"allOf": [needs(a=NUMBER), needs(a={"minimum": 1}, b=TEXT)]}
    assert sent(schema) == needs(a=NUMBER | {"minimum": 1}, b=TEXT)


def test_a_reference_at_the_top_is_followed_even_if_it_loops():
    node = needs(name=TEXT) | {"allOf": [{"$ref": "#/$defs/node"}]}
    assert sent({"$ref": "#/$defs/node", "$defs": {"node": node}})["properties"] == {"name": TEXT}


@pytest.mark.parametrize("odd", [True, None, "x", [True, 1], [{"properties": {"a": True}, "required": 1, "$ref": 2}]])
def test_a_malformed_schema_is_still_sent_as_an_object(odd):
    assert sent({"anyOf": odd, "allOf": odd, "properties": {"b": {"type": "array", "items": odd}}})["type"] == "object"


@pytest.mark.parametrize(
    "pair", [TypeAdapter(tuple[int, str]).json_schema(), {"type": "array", "items": [NUMBER, TEXT]}]
)
def test_every_array_gets_items_and_still_takes_what_it_took(pair):
    schema = sent(needs(items={"anyOf": [pair]}, rest={"type": ["array", "null"], "default": {"type": "array"}}))
    assert schema["properties"]["items"]["anyOf"][0]["items"] == {"anyOf": [NUMBER, TEXT]}
    assert schema["properties"]["rest"] == {"type": ["array", "null"], "default": {"type": "array"}, "items": {}}
    jsonschema.validate({"items": [1, "a"], "rest": [None]}, schema)


def nested_tuples(depth):
    return {"type": "array", "prefixItems": [nested_tuples(depth - 1)]} if depth else TEXT


@pytest.mark.parametrize(
    "schema",
    [
        needs(a=nested_tuples(16)),
        needs(a={"description": "x" * 50_000}) | {"anyOf": [needs(a={"const": n}) for n in range(500)]},
        {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(2_000)}},
    ],
    ids=["tuples", "alternatives", "references"],
)
def test_what_is_sent_stays_in_proportion_to_the_schema(schema):
    assert len(repr(sent(schema))) < 10 * len(repr(schema))
