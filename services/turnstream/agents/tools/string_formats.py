"""JSON Schema's `format`s, each checked by the pydantic type that gives it.

Of a type that a caller passes to `run`, the worker has only the schema. What passes here, that type can read.
"""

import functools
from datetime import date, datetime, time, timedelta
from importlib.util import find_spec
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from typing import Any
from uuid import UUID

import pydantic

from turnstream.protocol.wire import encode


@functools.cache
def format_checker() -> Any:
    import jsonschema

    kinds: list[Any] = [date, datetime, time, timedelta, UUID, pydantic.AnyUrl, pydantic.Base64Bytes]
    kinds += [pydantic.UUID1, pydantic.UUID3, pydantic.UUID4, pydantic.UUID5, pydantic.UUID6, pydantic.UUID7]
    kinds += [IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network]
    kinds += [pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork]
    if find_spec("email_validator"):  # Without it, jsonschema's own check of an address stays.
        kinds.append(pydantic.EmailStr)
    checker = jsonschema.FormatChecker(formats=["email"])
    for adapter in map(pydantic.TypeAdapter, kinds):
        checker.checks(adapter.json_schema()["format"], raises=ValueError)(functools.partial(_fits, adapter))
    return checker


def _fits(adapter: pydantic.TypeAdapter[Any], value: object) -> bool:
    try:
        if isinstance(value, str):
            adapter.validate_json(encode(value))
    except pydantic.ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    return True
