"""Checking arguments against a JSON Schema. jsonschema is slow to import, so it is loaded on first use."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import regress

from turnstream.agents.calling import describe
from turnstream.agents.string_formats import format_checker
from turnstream.protocol.wire import JsonObject, clip, valid_text

Problems = list[tuple[Iterable[object], str]]
"""Mistakes in a value, each given as a path and a message."""


def listed(heading: str, problems: Iterable[tuple[Iterable[object], str]], whole: str) -> str:
    """The mistakes in words for a model. `whole` stands for an empty path."""
    lines = [f"- {'.'.join(map(str, path)) or whole}: {message}" for path, message in problems]
    return valid_text(clip("\n".join([heading, *lines]), 4_000))


class Schema:
    def __init__(self, schema: JsonObject, *, of_output: bool = False, known_sound: bool = False) -> None:
        """Raises ValueError unless the schema is sound and, without `of_output`, describes an object.

        Only output has its `format`s checked. A tool may mean its own thing by one, and can refuse the call itself.

        Finding out whether it is sound takes seconds for a large one, and `known_sound` skips that.
        """
        import jsonschema
        import referencing

        if not of_output and schema.get("type") != "object":
            raise ValueError('It must have type = "object", since arguments are named')
        formats = jsonschema.FormatChecker(formats=())
        formats.checks("regex", raises=ValueError)(lambda value: not isinstance(value, str) or bool(_matcher(value)))
        try:
            dialect: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
            if not known_sound:
                dialect.check_schema(schema, format_checker=formats)
        except jsonschema.SchemaError as error:
            raise ValueError(f"It is not valid JSON Schema at {error.json_path}: {clip(error.message, 200)}") from None
        except (TypeError, AttributeError):
            raise ValueError("Its $schema must be a URI") from None
        except RecursionError:
            raise ValueError("It nests too deeply") from None
        # On a $ref back to a root that names its $schema, jsonschema would return to Python's patterns.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        # With a registry of our own, a $ref is never fetched from the network.
        self._validator = _with_ecmascript_patterns(dialect)(
            root, registry=referencing.Registry(), format_checker=format_checker() if of_output else None
        )

    def problems(self, args: Any) -> Problems:
        try:
            errors = itertools.islice(self._validator.iter_errors(args), 10)
            return [(error.absolute_path, clip(_explained(error), 300)) for error in errors]
        except re.error:
            return []  # jsonschema reads the patterns beside `unevaluatedProperties` itself. The tool has to check.
        except Exception as error:  # Such as a $ref that leads nowhere, or in a circle.
            return [((), f"They cannot be checked, because the tool's schema is faulty: {clip(describe(error), 300)}")]


def _explained(error: Any) -> str:
    return f"{error.message}: {error.cause}" if error.cause else str(error.message)


def check_references(schema: JsonObject) -> None:
    """Raises ValueError if a $ref of this sound schema leads nowhere, so that no value which needs it could pass."""
    import referencing.exceptions
    import referencing.jsonschema

    root = referencing.Resource.from_contents(schema, default_specification=referencing.jsonschema.DRAFT202012)
    found = [(root, referencing.Registry().resolver_with_root(root))]
    for resource, resolver in found:  # The list grows as subschemas are found.
        reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
        try:
            # jsonschema has the metaschemas built in.
            if isinstance(reference, str) and "//json-schema.org/" not in reference:
                resolver.lookup(reference)
            found += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]
        except AttributeError:
            continue  # referencing cannot walk an old draft's `dependencies` that has both schemas and lists.
        except (referencing.exceptions.Unresolvable, TypeError, ValueError):
            problem = f"Its $ref {reference!r:.200} leads nowhere. Nothing is fetched, so define it in $defs"
            raise ValueError(problem) from None


@functools.lru_cache(maxsize=1_024)
def _matcher(pattern: str) -> Callable[[str], object]:
    """A function that searches text for the pattern. Raises ValueError if the pattern cannot be read.

    JSON Schema's patterns are ECMAScript's, in Unicode mode. Schemas are also written with Python's syntax, and with
    that of ECMAScript's older mode, in which `\\Z` would be a letter. So that mode comes last.
    """
    # Unicode mode refuses a needless escape such as `\:`, so escaped punctuation is given by its code point.
    strict = re.sub(r"\\([\W_])", lambda escape: f"\\u{{{ord(escape[1]):x}}}", pattern)
    with contextlib.suppress(regress.RegressError):
        return regress.Regex(strict, "u").find
    with contextlib.suppress(re.error, OverflowError):
        return re.compile(pattern).search
    with contextlib.suppress(regress.RegressError):
        return regress.Regex(pattern).find
    raise ValueError(pattern)


@functools.cache
def _with_ecmascript_patterns(dialect: Any) -> Any:
    import jsonschema

    def pattern(validator: Any, expected: str, value: Any, schema: JsonObject) -> Iterator[Exception]:
        if isinstance(value, str) and not _matcher(expected)(value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expected!r}")

    def pattern_properties(validator: Any, patterns: JsonObject, value: Any, schema: JsonObject) -> Iterator[Exception]:
        for name, expected in itertools.product(value if isinstance(value, dict) else (), patterns):
            if _matcher(expected)(name):
                yield from validator.descend(value[name], patterns[expected], path=name)

    def additional_properties(validator: Any, allowed: Any, value: Any, schema: JsonObject) -> Iterator[Exception]:
        if isinstance(value, dict):
            matchers = list(map(_matcher, schema.get("patternProperties", ())))
            others = {name: item for name, item in value.items() if not any(match(name) for match in matchers)}
            named = {"properties": schema.get("properties", {})}
            yield from dialect.VALIDATORS["additionalProperties"](validator, allowed, others, named)

    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    return jsonschema.validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
