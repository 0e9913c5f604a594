"""`tool(schema=)`."""

from functools import partial

import pytest

from turnstream import ConfigError, ToolContext, tool
from turnstream.testing import RecordingContext

SCHEMA = {"type": "object", "properties": {"order-id": {"type": "integer"}}, "required": ["order-id"]}


async def lookup(ctx: ToolContext, database: "OnlyForTypeCheckers", **arguments):  # noqa: F821
    return f"{ctx.deps} {database} {arguments}"


async def test_the_schema_is_offered_and_checked_and_the_function_gets_plain_keywords():
    found = tool(partial(lookup, database="orders"), schema=SCHEMA, description="Find it.")
    ctx = RecordingContext(deps="pool")

    assert (found.spec.schema, found.spec.description) == (SCHEMA, "Find it.")
    assert (await ctx.run(found, **{"order-id": 7})).text == "pool orders {'order-id': 7}"
    assert "order-id: 'x' is not of type 'integer'" in await found.check({"order-id": "x"})
    for reserved in ("ctx", "database"):
        assert "cannot be given" in await found.check({"order-id": 7, reserved: 1})


@pytest.mark.parametrize(
    ("schema", "cause"), [({"type": "array"}, "must have type"), (int, "must be a dict"), (SCHEMA, "does not fit")]
)
def test_a_schema_that_cannot_work_is_refused_at_once(schema, cause):
    with pytest.raises(ConfigError, match=cause):
        tool(lambda order: order, name="lookup", schema=schema)
