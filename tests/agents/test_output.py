"""What a run logs as its output is what the caller's type reads."""

from datetime import date, datetime, time, timedelta
from ipaddress import IPv4Address
from uuid import UUID

import jsonschema
import pytest
from pydantic import UUID4, AnyUrl, BaseModel, Field, SecretStr, field_serializer, field_validator

from turnstream.agents.tools.output import Output
from turnstream.client.outputs import schema_of, typed_output


class Score(BaseModel):
    share: float

    @field_validator("share")
    @classmethod
    def _as_fraction(cls, percent):
        return percent / 100


class Login(BaseModel):
    password: SecretStr


class Verdict(BaseModel):
    reasoning: str = Field("", exclude=True)


class Due(BaseModel):
    day: date

    @field_serializer("day")
    def _american(self, day):
        return day.strftime("%Y-%d-%m")


class Order(BaseModel):
    order_id: int = Field(serialization_alias="orderId")


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (Score, {"share": 80}),
        (Login, {"password": "tulip"}),
        (Verdict, {"reasoning": "Late."}),
        (Due, {"day": "2027-03-04"}),
        (Order, {"order_id": 7}),
    ],
)
def test_the_caller_gets_what_its_type_makes_of_the_models_arguments(kind, args):
    logged = Output.of_type(kind).from_arguments(args).output

    assert typed_output(kind, logged, "run") == kind.model_validate(args)


@pytest.mark.parametrize(
    ("kind", "bad", "good"),
    [
        (date, "4 March 2027", "2027-03-04"),
        (datetime, "2027-02-30T10:00:00Z", "2027-03-04T10:00:00"),
        (time, "noon", "12:00"),
        (timedelta, "a while", "PT2H"),
        (UUID, "unknown", "0b9f6c1e-52a4-1c0e-9a53-7d2f6a1c8e11"),
        (UUID4, "0b9f6c1e-52a4-1c0e-9a53-7d2f6a1c8e11", "0b9f6c1e-52a4-4c0e-9a53-7d2f6a1c8e11"),
        (AnyUrl, "their site", "https://example.com"),
        (IPv4Address | None, "1.2.3", None),
    ],
)
def test_a_format_that_the_callers_type_would_refuse_goes_back_to_the_model(kind, bad, good):
    output = Output(schema_of(kind))

    assert bad in output.from_arguments({"result": bad}).problem
    assert output.from_arguments({"result": good}) == (good, None)
    typed_output(kind, good, "run")


@pytest.mark.parametrize("more", [{}, {"$id": "https://example.com/tree"}])
def test_the_model_is_shown_a_recursive_list_as_it_is_checked(more):
    node = {"type": "object", "properties": {"default": {"$ref": "#"}, "first": {"$ref": "#/items"}}}
    schema = {"type": "array", "items": {"$ref": "#/$defs/node"}, "$defs": {"node": node}} | more
    output = Output(schema)
    shown = jsonschema.Draft202012Validator(output.spec.schema)

    for tree, valid in [([{"default": [{}], "first": {}}], True), ([{"default": {"result": []}}], False)]:
        assert shown.is_valid({"result": tree}) == (not output.from_arguments({"result": tree}).problem) == valid
