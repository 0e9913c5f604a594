"""Annotations are postponed here, as in many a user's module. test_functions.py has them evaluated."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import functools
import math
import threading
import uuid
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar, Unpack

import jsonschema
import pydantic
import pytest
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from turnstream.agents import tool
from turnstream.protocol.tools import ToolContext
from turnstream.testing import RecordingContext

T = TypeVar("T")
LOCK = threading.Lock()


class Tree(pydantic.BaseModel):
    children: list[Tree] = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Box(pydantic.BaseModel, Generic[T]):
    item: T


@dataclasses.dataclass
class Point:
    x: int


class Pair(NamedTuple):
    left: int
    right: str


class Filters(TypedDict):
    since: datetime.date
    limit: NotRequired[int]


class Colour(enum.Enum):
    RED = "red"


def positional(a: int, ctx: ToolContext, b: int = 2, /, c: int = 3):
    return a, ctx.idempotency_key, b, c


def starred(first: int, *rest: int, last: int = 0, **others: datetime.date):
    return first, rest, last, others


def untyped(a, *args, **kwargs):
    return a, args, kwargs


def unpacked(**filters: Unpack[Filters]):
    return filters


def aliased(
    sender: Annotated[str, Field(alias="from")],
    kind: str = Field(alias="class"),
    size: int = Field(1, validation_alias=AliasChoices("n", "count")),
    _id: Annotated[int, Field(alias="id")] = 0,
):
    return sender, kind, size, _id


def clashing(json: int, copy: int, model_fields: int, Config: int, title: int, cls: int, function: int, __x: int):
    return json, copy, model_fields, Config, title, cls, function, __x


def containers(pair: tuple[int, str], many: tuple[int, ...], named: Pair, unique: set[int], by_id: dict[int, Colour]):
    return pair, many, named, unique, by_id


def models(tree: Tree, pet: Annotated[Cat | Dog, Field(discriminator="kind")], box: Box[Point], filters: Filters):
    return tree, pet, box, filters


def scalars(a: int | str | None, b: decimal.Decimal, c: uuid.UUID, d: Path, e: bytes, f: datetime.timedelta):
    return a, b, c, d, e, f


def defaults(a: list[int] = Field(default_factory=list), b: float = math.inf, c: Any = LOCK, d: int = None):  # noqa: B008, RUF013
    return a, b, c, d


def validated(low: int, high: Annotated[int, pydantic.AfterValidator(lambda high, info: high + info.data["low"])]):
    return high


@functools.cache
def cached(colour: Colour):
    return colour


class Shop:
    class Size(enum.Enum):
        BIG = "big"

    def price(self, size: Size):
        return size

    @classmethod
    def open(cls, at: Point):
        return at

    async def __call__(self, a: int, at: Point, ctx: ToolContext):
        await ctx.progress("working")
        return a, at


DAY = datetime.date(2024, 1, 2)
CALLS = [
    (positional, {"a": 1, "c": 4}, (1, "test-key", 2, 4)),
    (starred, {"first": 1, "rest": [2, 3], "due": "2024-01-02"}, (1, (2, 3), 0, {"due": DAY})),
    (starred, {"first": 1}, (1, (), 0, {})),
    (untyped, {"a": 1, "args": ["b"], "kwargs": 2, "schema": 3}, (1, ("b",), {"kwargs": 2, "schema": 3})),
    (unpacked, {"since": "2024-01-02"}, {"since": DAY}),
    (unpacked, {"since": "2024-01-02", "limit": 1}, {"since": DAY, "limit": 1}),
    (aliased, {"from": "ada", "class": "a", "n": 2, "id": 3}, ("ada", "a", 2, 3)),
    (
        clashing,
        dict.fromkeys(["json", "copy", "model_fields", "Config", "title", "cls", "function", "__x"], 1),
        (1,) * 8,
    ),
    (
        containers,
        {"pair": [1, "a"], "many": [1, 2], "named": [1, "a"], "unique": [1], "by_id": {"1": "red"}},
        ((1, "a"), (1, 2), Pair(1, "a"), {1}, {1: Colour.RED}),
    ),
    (
        models,
        {
            "tree": {"children": [{}]},
            "pet": {"kind": "dog"},
            "box": {"item": {"x": 1}},
            "filters": {"since": "2024-01-02"},
        },
        (Tree(children=[Tree()]), Dog(kind="dog"), Box[Point](item=Point(1)), {"since": DAY}),
    ),
    (
        scalars,
        {"a": None, "b": "1.10", "c": str(uuid.UUID(int=1)), "d": "a/b", "e": "hi", "f": "PT1S"},
        (None, decimal.Decimal("1.10"), uuid.UUID(int=1), Path("a/b"), b"hi", datetime.timedelta(seconds=1)),
    ),
    (defaults, {}, ([], math.inf, LOCK, None)),
    (validated, {"low": 1, "high": 2}, 3),
    (cached, {"colour": "red"}, Colour.RED),
    (Shop().price, {"size": "big"}, Shop.Size.BIG),
    (Shop.open, {"at": {"x": 1}}, Point(1)),
    (Point, {"x": 1}, Point(1)),
    (functools.partial(positional, 7), {}, (7, "test-key", 2, 3)),
    (functools.partial(starred, 7, last=9), {"rest": [8]}, (7, (8,), 9, {})),
]


@pytest.mark.parametrize(("function", "args", "expected"), CALLS)
@pytest.mark.filterwarnings("error")
async def test_a_call_that_fits_the_offered_schema_arrives_as_python_values(function, args, expected):
    received = []

    @functools.wraps(function, updated=())
    def recording(*positional, **keywords):
        received.append(function(*positional, **keywords))

    offered = tool(recording, name="t")
    assert offered.spec.schema == tool(function).spec.schema
    jsonschema.validate(args, offered.spec.schema)
    reply = await RecordingContext().run(offered, **args)
    assert (reply.text, received) == ("", [expected])


async def test_callable_objects_and_their_partials_are_tools():
    ctx = RecordingContext()
    assert (await ctx.run(Shop(), a=1, at={"x": 2})).text == '[1,{"x":2}]'
    assert (await ctx.run(functools.partial(Shop(), 1), at={"x": 2})).text == '[1,{"x":2}]'


async def test_a_decorated_method_is_bound_to_its_instance():
    @dataclasses.dataclass
    class Till:
        cents: int

        @tool(approval=True)
        def add(self, cents: int):
            return self.cents + cents

    add = Till(5).add
    assert (add.spec.name, add.spec.approval, list(add.spec.schema["properties"])) == ("add", True, ["cents"])
    assert ((await RecordingContext().run(add, cents=2)).text, add(3)) == ("7", 8)


async def test_a_local_function_may_use_local_types():
    class Size(enum.Enum):
        BIG = "big"

    @dataclasses.dataclass
    class Order:
        size: Size

    @tool
    def place(order: Order):
        return order.size.name

    assert (await RecordingContext().run(place, order={"size": "big"})).text == "BIG"


async def test_other_keywords_are_checked_and_cannot_replace_what_the_program_gives():
    def query(database: str, ctx: ToolContext, **filters: int): ...

    bound = tool(functools.partial(query, database="main"))
    assert bound.spec.schema == {"type": "object", "properties": {}, "additionalProperties": {"type": "integer"}}
    assert await bound.check({"age": 1}) is None
    assert "- age: " in await bound.check({"age": "old"})
    assert "'database' cannot be given" in await bound.check({"database": 1})
    assert "'ctx' cannot be given" in await bound.check({"ctx": 1})
