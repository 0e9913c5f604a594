"""Checking arguments against a JSON Schema. jsonschema is slow to import, so it is loaded on first use."""

import itertools
from collections.abc import Iterable

from turnstream.agents.calling import describe
from turnstream.protocol.wire import JsonObject, clip


class Schema:
    def __init__(self, schema: JsonObject) -> None:
        """Raises ValueError unless the schema is sound and describes an object."""
        import jsonschema
        import referencing

        if schema.get("type") != "object":
            raise ValueError('It must have type = "object", since arguments are named')
        try:
            dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
            dialect.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"It is not valid JSON Schema at {error.json_path}: {clip(error.message, 200)}") from None
        except (TypeError, AttributeError):
            raise ValueError("Its $schema must be a URI") from None
        # With a registry of our own, a $ref is never fetched from the network.
        self._validator = dialect(schema, registry=referencing.Registry())

    def problems(self, args: JsonObject) -> list[tuple[Iterable[object], str]]:
        try:
            errors = itertools.islice(self._validator.iter_errors(args), 10)
            return [(error.absolute_path, clip(error.message, 300)) for error in errors]
        except Exception as error:  # Such as a $ref that leads nowhere, or in a circle.
            return [((), f"They cannot be checked, because the tool's schema is faulty: {clip(describe(error), 300)}")]
