"""Checking arguments against a JSON Schema. jsonschema is slow to import, so it is loaded on first use."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import regress

from turnstream.agents.calling.child_processes import ChildProcesses, OverLimit
from turnstream.agents.calling.containment import CallFailed, describe
from turnstream.agents.tools.quick_checks import TooSlow, before_step, quickly, search_may_be_slow
from turnstream.agents.tools.string_formats import format_checker
from turnstream.protocol.wire import JsonObject, clip, encode, valid_text

CHECK_S = 5.0
checkers = ChildProcesses(preloaded=["jsonschema"])

_QUICK_UNIQUE_ITEMS = 50  # jsonschema may compare each item with every other.
# Under these, jsonschema goes on with keywords of its own, which know no deadline.
_UNWATCHED = re.compile(rb'"\$schema"|//json-schema\.org/|"unevaluated')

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
        self._encoded = encode(schema)
        self._may_be_slow = bool(_UNWATCHED.search(encode(root)))
        # With a registry of our own, a $ref is never fetched from the network.
        self._validator = _with_ecmascript_patterns(dialect)(
            root, registry=referencing.Registry(), format_checker=format_checker() if of_output else None
        )

    async def check(self, args: Any) -> Problems:
        """The problems of a tool's arguments, found within a time limit and without holding up the event loop."""
        with contextlib.suppress(TooSlow), quickly():
            return self.problems(args)
        try:
            return await checkers.call(_problems, self._encoded, args, limit_s=CHECK_S)
        except OverLimit:
            return [((), f"Checking them against the tool's schema takes over {CHECK_S:g} s. Give simpler ones.")]
        except CallFailed as error:
            return [((), f"They could not be checked. {error}")]

    def problems(self, args: Any) -> Problems:
        """This has no time limit, except within `quickly()`."""
        before_step(may_be_slow=self._may_be_slow)
        try:
            errors = itertools.islice(self._validator.iter_errors(args), 10)
            return [(tuple(error.absolute_path), clip(_explained(error), 300)) for error in errors]
        except TooSlow:
            raise
        except re.error:
            return []  # jsonschema reads the patterns beside `unevaluatedProperties` itself. The tool has to check.
        except Exception as error:  # Such as a $ref that leads nowhere, or in a circle.
            return [((), f"They cannot be checked, because the tool's schema is faulty: {clip(describe(error), 300)}")]


def _problems(schema: bytes, args: Any) -> Problems:
    return _sound_schema(schema).problems(args)


@functools.lru_cache(maxsize=256)
def _sound_schema(schema: bytes) -> Schema:
    return Schema(msgspec.json.decode(schema), known_sound=True)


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


def _matches(pattern: str, text: str) -> bool:
    before_step(may_be_slow=search_may_be_slow(pattern, text))
    return bool(_matcher(pattern)(text))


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
        if isinstance(value, str) and not _matches(expected, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expected!r}")

    def pattern_properties(validator: Any, patterns: JsonObject, value: Any, schema: JsonObject) -> Iterator[Exception]:
        for name, expected in itertools.product(value if isinstance(value, dict) else (), patterns):
            if _matches(expected, name):
                yield from validator.descend(value[name], patterns[expected], path=name)

    def additional_properties(validator: Any, allowed: Any, value: Any, schema: JsonObject) -> Iterator[Exception]:
        if isinstance(value, dict):
            patterns = schema.get("patternProperties", ())
            others = {name: item for name, item in value.items() if not any(_matches(one, name) for one in patterns)}
            named = {"properties": schema.get("properties", {})}
            yield from dialect.VALIDATORS["additionalProperties"](validator, allowed, others, named)

    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    watched = {name: _watched(name, keyword) for name, keyword in (dialect.VALIDATORS | keywords).items()}
    return jsonschema.validators.extend(dialect, watched)  # type: ignore[no-untyped-call]


def _watched(name: str, keyword: Callable[..., Any]) -> Callable[..., Any]:
    def step(validator: Any, expected: Any, value: Any, schema: JsonObject) -> Any:
        before_step(may_be_slow=name == "uniqueItems" and isinstance(value, list) and len(value) > _QUICK_UNIQUE_ITEMS)
        return keyword(validator, expected, value, schema)

    return step
