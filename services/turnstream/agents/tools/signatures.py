"""Turning a function's signature into a JSON Schema, and a call's JSON into that function's arguments."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from turnstream.agents.tools.results import plain_json
from turnstream.agents.tools.schemas import Schema
from turnstream.protocol.wire import JsonObject, encode


class Signature:
    """Every parameter is offered by name, even a positional one. `*args` is a list, and `**kwargs` any other name."""

    def __init__(self, function: Callable[..., Any], context_types: tuple[type, ...]) -> None:
        """A parameter of one of the `context_types` is not offered. Raises what pydantic does for a bad type."""
        # What a partial binds is the program's choice, and not for the model to see or override.
        namespace, bound = _unwrapped(function, context_types)
        self._parameters: list[tuple[Parameter, str | None]] = []
        """Each parameter with the name of its field in the model, or with None if it takes the context."""
        self._reserved_names = set(bound)
        fields: dict[str, Any] = {}
        for parameter, hint in _typed_parameters(function, namespace, skip=bound):
            if parameter.kind is Parameter.VAR_KEYWORD:
                fields["__pydantic_extra__"] = (dict[str, hint], pydantic.Field(init=False))  # type: ignore[valid-type]
                continue
            if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                self._reserved_names.add(parameter.name)
            if _is_context(hint, context_types):
                self._parameters.append((parameter, None))
                continue
            field = _field_name(parameter.name)
            self._parameters.append((parameter, field))
            if parameter.kind is Parameter.VAR_POSITIONAL:
                hint = list[hint]  # type: ignore[valid-type]
            if field != parameter.name:
                hint = _with_alias(hint, parameter.name)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                fields[field] = (hint, [])
            elif parameter.default is _ABSENT:
                fields[field] = (hint, pydantic.Field(default_factory=lambda: _ABSENT))
            else:
                fields[field] = (hint, ... if parameter.default is Parameter.empty else parameter.default)
        self._model = _model(fields)
        self._model.model_rebuild(_types_namespace=namespace)
        schema = self._model.model_json_schema(schema_generator=_ForModels)
        del schema["title"]
        self.schema: JsonObject = plain_json(schema)

    def bind(self, args: JsonObject, context: object) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for a call. Raises pydantic's error, or whatever a validator does."""
        parsed = self._model.model_validate_json(encode(args))
        positional: list[Any] = []
        keywords = dict(parsed.model_extra or {})
        if taken := self._reserved_names & keywords.keys():
            raise ValueError(f"{min(taken)!r} cannot be given.")
        has_star = any(parameter.kind is Parameter.VAR_POSITIONAL for parameter, _ in self._parameters)
        for parameter, field in self._parameters:
            value: Any = getattr(parsed, field) if field else context
            if parameter.kind is Parameter.VAR_POSITIONAL:
                positional += value
            elif parameter.kind is Parameter.POSITIONAL_ONLY or (
                has_star and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
            ):
                positional.append(value)
            elif value is not _ABSENT:
                keywords[parameter.name] = value
        return positional, keywords


class GivenSignature:
    """For a function with a schema of its own. It gets the arguments by keyword, as the JSON that the model wrote."""

    def __init__(self, function: Callable[..., Any], context_types: tuple[type, ...], schema: JsonObject) -> None:
        """Raises ValueError for a faulty schema, and TypeError if the function cannot take what that describes."""
        self.schema: JsonObject = plain_json(schema)
        self.checker = Schema(self.schema)
        namespace, bound = _unwrapped(function, context_types)
        signature = inspect.signature(function)
        self._context_names = []
        for parameter in signature.parameters.values():
            with suppress(NameError):  # The other types are not needed, and may exist only for type checkers.
                if _is_context(_resolve(parameter, namespace), context_types):
                    self._context_names.append(parameter.name)
        self._reserved_names = bound.union(self._context_names)
        signature.bind_partial(**dict.fromkeys(self.schema.get("properties", ())))

    def bind(self, args: JsonObject, context: object) -> tuple[list[Any], dict[str, Any]]:
        if taken := self._reserved_names & args.keys():
            raise ValueError(f"{min(taken)!r} cannot be given.")
        return [], args | dict.fromkeys(self._context_names, context)


def _unwrapped(function: Callable[..., Any], context_types: tuple[type, ...]) -> tuple[dict[str, Any], set[str]]:
    """The names that the function's annotations may use, and the keywords that a partial has bound."""
    inner, bound = function, set[str]()
    while isinstance(inner := inspect.unwrap(inner), functools.partial):
        bound |= inner.keywords.keys()
        inner = inner.func
    return {kind.__name__: kind for kind in context_types} | _namespace(inner), bound


def _is_context(hint: Any, context_types: tuple[type, ...]) -> bool:
    choices = [typing.get_origin(choice) or choice for choice in (hint, *typing.get_args(hint))]
    return any(choice is kind for choice in choices for kind in context_types)


_ABSENT = object()
"""The default of a key that `**kwargs: Unpack[...]` does not require. Such a key is passed only if it was given."""


class _ForModels(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # Titles repeat the names, and cost tokens in every request.

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if described.get("default") in (float("inf"), float("-inf")):
            del described["default"]  # JSON would show it as null, which the parameter does not take.
        return described


def _model(fields: dict[str, Any]) -> type[pydantic.BaseModel]:
    """As `pydantic.create_model`, which cannot give a type to extra fields."""
    config = pydantic.ConfigDict(extra="allow" if "__pydantic_extra__" in fields else "forbid")
    body = {field: default for field, (_, default) in fields.items() if default is not ...}
    annotations = {field: hint for field, (hint, _) in fields.items()}
    return type(
        "Arguments",
        (pydantic.BaseModel,),
        body | {"__annotations__": annotations, "__module__": __name__, "model_config": config},
    )


def _with_alias(hint: Any, alias: str) -> Any:
    """The alias goes first among the annotations, so that one which the user gave replaces it."""
    base, *annotations = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    return Annotated[base, pydantic.Field(alias=alias), *annotations]


def _field_name(name: str) -> str:
    """pydantic keeps some names for itself, such as `schema` and `_private`."""
    is_reserved = name.startswith(("_", "model_")) or name == "Config" or hasattr(pydantic.BaseModel, name)
    return f"parameter {name}" if is_reserved else name


def _typed_parameters(
    function: Callable[..., Any], namespace: dict[str, Any], skip: set[str]
) -> Iterator[tuple[Parameter, Any]]:
    """Each parameter with its type. `**kwargs: Unpack[SomeTypedDict]` gives a parameter for each key."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in skip:
            continue
        hint = _resolve(parameter, namespace)
        if parameter.kind is not Parameter.VAR_KEYWORD or not _is_form(hint, "Unpack"):
            yield parameter, hint
            continue
        [keys] = typing.get_args(hint)
        for name, hint in typing.get_type_hints(keys, localns=namespace, include_extras=True).items():
            required = name in keys.__required_keys__
            while _is_form(hint, "Required", "NotRequired", "ReadOnly"):
                # With postponed annotations, `__required_keys__` does not know of these marks.
                required = _is_form(hint, "Required") or (required and not _is_form(hint, "NotRequired"))
                [hint] = typing.get_args(hint)
            if name not in skip:
                yield Parameter(name, Parameter.KEYWORD_ONLY, default=Parameter.empty if required else _ABSENT), hint


def _is_form(hint: Any, *names: str) -> bool:
    origin = typing.get_origin(hint)
    return any(origin is getattr(module, name, ...) for module in (typing, typing_extensions) for name in names)


def _resolve(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    # Hints are resolved one at a time, so that a return type imported only for type checkers does no harm.
    def holder() -> None: ...

    holder.__annotations__ = {"hint": Any if parameter.annotation is Parameter.empty else parameter.annotation}
    return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]


def _namespace(function: Callable[..., Any]) -> dict[str, Any]:
    """The names that the function's annotations may use, if they are strings."""
    owner = getattr(function, "__self__", function)
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = inspect.unwrap(type(function).__call__)
    names = dict(getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {}))
    # A function that was defined inside another may use that one's local types, for as long as it is running.
    frame, enclosing = sys._getframe(), []
    while frame.f_back:
        frame = frame.f_back
        if getattr(function, "__qualname__", "").startswith(f"{frame.f_code.co_qualname}.<locals>."):
            enclosing.append(frame.f_locals)
    for variables in reversed(enclosing):
        names.update(variables)
    for base in reversed((owner if inspect.isclass(owner) else type(owner)).__mro__):
        names |= {name: value for name, value in vars(base).items() if inspect.isclass(value)}
    return names | {variable.__name__: variable for variable in getattr(function, "__type_params__", ())}
