"""A model's secrets: sent in its headers, and kept out of every log."""

from collections.abc import Iterator

from turnstream.providers.models import Model, read_variable
from turnstream.secrecy import Secret, in_url, names_a_secret


def all_headers(model: Model) -> dict[str, str]:
    """The fixed headers, and those whose values are in the environment."""
    return model.headers | {name: read_variable(variable) for name, variable in model.header_env.items()}


def secrets_of(model: Model) -> Iterator[Secret]:
    yield Secret(model.key())
    yield from in_url(model.base_url)
    yield from (Secret(read_variable(variable)) for variable in model._secret_variables())
    yield from (
        Secret(value) for name, value in model.extra_body.items() if isinstance(value, str) and _is_credential(name)
    )
    for name, value in all_headers(model).items():
        if name in model.header_env or names_a_secret(name):
            yield Secret(value.rpartition(" ")[2])  # Servers echo what they were sent, some without the "Bearer ".


def _is_credential(name: str) -> bool:
    return names_a_secret(name) and "cache" not in name  # `prompt_cache_key` is a label, often a product's name.
