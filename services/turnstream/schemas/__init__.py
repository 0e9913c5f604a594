"""Generates the files of `schemas/` from `protocol`: python -m turnstream.schemas FOLDER."""

import json

from turnstream.protocol.wire import JsonObject
from turnstream.schemas.asyncapi import asyncapi
from turnstream.schemas.json_schema import json_schemas
from turnstream.schemas.openapi import openapi


def generate() -> dict[str, str]:
    """Each file's name and text."""
    documents: dict[str, JsonObject] = json_schemas() | {"asyncapi.json": asyncapi(), "openapi.json": openapi()}
    return {name: json.dumps(document, indent=2, ensure_ascii=False) + "\n" for name, document in documents.items()}
