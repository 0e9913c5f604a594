"""A model's secrets: sent in its headers, and kept out of every log."""

import re

from turnstream.providers.models import Model, read_variable

_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie")
_SHORTEST_SECRET = 8


def all_headers(model: Model) -> dict[str, str]:
    """The fixed headers, and those whose values are in the environment."""
    return model.headers | {name: read_variable(variable) for name, variable in model.header_env.items()}


def without_secrets(model: Model, text: str) -> str:
    """The text as it may be logged. Servers echo what they were sent, some without the "Bearer " before it."""
    secrets = [model.key()] + [
        value.rpartition(" ")[2]
        for name, value in all_headers(model).items()
        if name in model.header_env or (_SECRET_HEADER.search(name) and len(value) >= _SHORTEST_SECRET)
    ]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text
