"""Durable LLM agent sessions as a service on NATS JetStream."""

import ast
import importlib
import os

# `__init__.pyi` lists the public names. Each is imported on first use, so that a client or `turnstream --help` does
# not pay for the services.
with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), "rb") as _stub:
    _HOMES = {alias.name: line.module for line in ast.parse(_stub.read()).body for alias in line.names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
