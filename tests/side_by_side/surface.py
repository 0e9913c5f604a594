"""What a version offers to programs, as sentences: `python -m tests.side_by_side.surface` prints them as JSON.

`offers` may only grow from one version to the next. `demands` and `choices` are lists by owner: a released owner may
demand nothing new, and a released enum that callers read may neither gain nor lose a value.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from collections import defaultdict
from unittest import mock

import msgspec
from pydantic import BaseModel

import turnstream
import turnstream.testing
from turnstream.cli import main
from turnstream.cli.parser import COMMANDS
from turnstream.schemas import generate

_PROTOCOLS = {"__aenter__", "__aexit__", "__aiter__", "__anext__", "__await__", "__call__"}
_PLAIN = (str, int, float, bool, tuple, type(None))


class Surface:
    def __init__(self, with_imports):
        self._with_imports = with_imports
        self.offers, self.demands, self.choices = set(), defaultdict(list), {}

    def add_value(self, name, value):
        self.offers.add(name)
        if inspect.ismodule(value):
            for inner, member in self._public(value).items():
                self.add_value(f"{name}.{inner}", member)
        elif inspect.isclass(value):
            self._add_class(name, value)
        elif inspect.isfunction(value) or inspect.ismethod(value):
            self._add_signature(name, value)

    def add_command(self, command):
        with (
            mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
            contextlib.suppress(SystemExit),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            main([*command, "--help"])
        self._add_parser(" ".join(["turnstream", *command]), print_help.call_args.args[0])

    def add_documents(self, documents):
        for channel in documents["asyncapi.json"]["channels"].values():
            self.offers.add(f"the subject {channel['address']}")
        for path, methods in documents["openapi.json"]["paths"].items():
            for method in methods.keys() - {"parameters"}:
                self.offers.add(route := f"the route {method.upper()} {path}")
                self.offers |= {f"{route} takes {one.get('name')}" for one in methods[method].get("parameters", [])}
        for document in ("asyncapi.json", "openapi.json"):
            for name, schema in documents[document]["components"]["schemas"].items():
                self._add_schema(f"the JSON {name}", schema)

    def _add_class(self, name, kind):
        self.offers |= {f"{name} is a {base.__name__}" for base in kind.__mro__[1:] if _is_public_base(base)}
        for member in dir(kind):
            owner = next((base for base in kind.__mro__ if member in vars(base)), object)
            if owner.__module__.startswith("turnstream") and (member in _PROTOCOLS or not member.startswith("_")):
                self.add_value(f"{name}.{member}", getattr(kind, member, None))
        if issubclass(kind, BaseModel):
            for field, info in kind.model_fields.items():
                default = inspect.Parameter.empty if info.is_required() else info.default
                self._add_parameter(name, inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY, default=default), 0)
        if dataclasses.is_dataclass(kind):
            self.offers |= {f"{name}.{field.name}" for field in dataclasses.fields(kind)}
        if issubclass(kind, msgspec.Struct):
            self._add_signature(name, kind)
        elif inspect.isfunction(kind.__init__) and kind.__init__.__module__.startswith("turnstream"):
            self._add_signature(name, kind.__init__)

    def _add_signature(self, name, function):
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            self.offers.add(f"{name} is async")
        self.demands.setdefault(name, [])
        made = _factory_defaults(function)
        parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
        for position, parameter in enumerate(parameters):
            self._add_parameter(name, parameter.replace(default=made.get(parameter.name, parameter.default)), position)

    def _add_parameter(self, owner, parameter, position):
        self.demands.setdefault(owner, [])
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            self.offers.add(f"{owner} takes any {parameter.kind.description} arguments")
            return
        label = f"argument {position}" if parameter.kind == parameter.POSITIONAL_ONLY else parameter.name
        if parameter.kind != parameter.POSITIONAL_ONLY:
            self.offers.add(f"{owner} takes {label} by keyword")
        if parameter.kind != parameter.KEYWORD_ONLY:
            self.offers.add(f"{owner} takes {label} at position {position}")
        if parameter.default is parameter.empty:
            self.demands[owner].append(label)
        elif isinstance(parameter.default, _PLAIN):
            self.offers.add(f"{owner} has the default {parameter.default!r} for {label}")

    def _add_parser(self, name, parser):
        self.offers.add(name)
        positionals = [action for action in parser._actions if not action.option_strings]
        self.demands[name] = []
        for action in parser._actions:
            for label in action.option_strings or [f"argument {positionals.index(action)}"]:
                self.offers.add(f"{name} takes {label}{'' if action.nargs == 0 else ' with a value'}")
                self.offers |= {f"{name} takes {choice} for {label}" for choice in action.choices or ()}
                self.demands[name] += [label] * action.required

    def _add_schema(self, name, schema, *, sent=False):
        self.offers.add(name)
        if sent:
            self.offers |= {f"{name} takes {value}" for value in schema.get("enum", [])}
        elif "enum" in schema:
            self.choices[name] = sorted(schema["enum"])
        if schema.get("additionalProperties") is False:  # Only what callers send is closed.
            sent = True
            self.demands[name] = schema.get("required", [])
        else:
            self.offers |= {f"{name} always has {field}" for field in schema.get("required", [])}
        for field, inner in schema.get("properties", {}).items():
            self._add_schema(f"{name}.{field}", inner, sent=sent)
        for inner in schema.get("anyOf", []):
            self._add_schema(name, inner, sent=sent)

    def _public(self, module):
        home = "turnstream" if self._with_imports else module.__name__
        names = getattr(module, "__all__", None) or [
            name
            for name, value in vars(module).items()
            if inspect.isclass(value) and value.__module__.startswith(home) and not name.startswith("_")
        ]
        return {name: getattr(module, name) for name in names}


def _factory_defaults(kind):
    fields = msgspec.structs.fields(kind) if inspect.isclass(kind) else ()
    return {field.name: field.default_factory() for field in fields if field.default_factory is not msgspec.NODEFAULT}


def _is_public_base(base):
    return base.__module__ == "builtins" or base.__name__ in turnstream.__all__


def describe(*, with_imports=True):
    """A module with no `__all__` promises the classes that it defines. A later version may import them there."""
    surface = Surface(with_imports)
    surface.add_value("turnstream", turnstream)
    surface.add_value("turnstream.testing", turnstream.testing)
    for command in [[], *([name] for name in COMMANDS)]:
        surface.add_command(command)
    surface.add_documents({name: json.loads(text) for name, text in generate().items()})
    return {"offers": sorted(surface.offers), "demands": surface.demands, "choices": surface.choices}


def broken_promises(old, new):
    broken = [f"gone: {offer}" for offer in sorted(set(old["offers"]) - set(new["offers"]))]
    for owner, demanded in old["demands"].items():
        broken += [f"{owner} now needs {label}" for label in new["demands"].get(owner, []) if label not in demanded]
    for owner, values in old["choices"].items():
        if new["choices"].get(owner) != values:
            broken.append(f"{owner} has other values: {new['choices'].get(owner)}")
    return broken


if __name__ == "__main__":
    print(json.dumps(describe(with_imports=False)))
