import jsonschema
import pytest

from turnstream.agents.tools.schemas import Schema, check_references
from turnstream.agents.tools.waiting_tools import client_tool
from turnstream.protocol.commands import ClientTool


def with_pattern(pattern):
    return Schema({"type": "object", "properties": {"v": {"type": "string", "pattern": pattern}}})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\p{L}\p{N} ]+$", "Åsa 7", "a!"),
        (r"^(?<word>[a-z]+)-\k<word>$", "a-a", "a-b"),
        (r"^a[^]b$", "a\nb", "ab"),
        (r"^\p{Lu}\:\-\\\_$", "É:-\\_", "p{Lu}:-\\_"),
        (r"^\u{1F600}.$", "😀😀", "😀"),
        (r"(?<=^a+)b", "aab", "cb"),
        (r"^\d+$", "12", "12\n"),
        (r"^(?<user>[\w-.]+)$", "a-b.c", "a b"),
        (r"(?i)\A(?P<python>a)\Z", "A", "AaZ"),
    ],
)
def test_a_pattern_means_what_its_author_meant(pattern, good, bad):
    schema = with_pattern(pattern)
    assert schema.problems({"v": good}) == []
    [(path, message)] = schema.problems({"v": bad})
    assert (list(path), "does not match" in message) == (["v"], True)


def test_a_pattern_that_nothing_can_read_is_refused():
    with pytest.raises(ValueError, match=r"properties\.v\.pattern"):
        with_pattern("(")


@pytest.mark.parametrize(
    "dialect", ["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"]
)
def test_patterns_of_names_hold_at_every_depth(dialect):
    schema = Schema(
        {
            "$schema": dialect,
            "type": "object",
            "properties": {"inner": {"$ref": "#"}},
            "patternProperties": {r"^\p{Lu}": {"type": "integer"}},
            "additionalProperties": False,
        }
    )
    assert schema.problems({"É": 1, "inner": {"Ø": 2}}) == []
    problems = schema.problems({"é": 1, "inner": {"Ø": "two"}})
    assert sorted(list(path) for path, _ in problems) == [[], ["inner", "Ø"]]


async def test_a_client_tools_schema_is_never_checked_against_the_metaschema(monkeypatch):
    """That takes seconds for a large one, and a worker would do it before each answer."""
    monkeypatch.setattr(jsonschema.Draft202012Validator, "check_schema", None)
    schema = {"properties": {"a": {"type": "string", "pattern": "^(a+)+$"}}, "required": ["a"]}
    tool = client_tool(ClientTool(name="find", description="", schema=schema))

    assert await tool.check({"a": "a" * 60 + "!"}) is None
    assert "required" in await tool.check({})


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"$ref": "#"}, "properties": {"$ref": True}, "default": {"$ref": "no schema"}},
        {"$id": "urn:a", "$ref": "#k", "$defs": {"k": {"$anchor": "k"}}},
        {"$ref": "https://json-schema.org/draft/2020-12/schema"},
        {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": {}, "b": ["a"]}},
    ],
)
def test_only_a_reference_that_leads_nowhere_is_refused(schema):
    check_references(schema)
    with pytest.raises(ValueError, match="leads nowhere"):
        check_references({"allOf": [schema, {"$ref": "#/$defs/lost"}]})
