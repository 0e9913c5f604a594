"""Sharing sessions out among the versions of an agent."""

import math
from collections.abc import Callable, Mapping
from hashlib import sha256

from turnstream.agents.calling.context import SessionContext
from turnstream.protocol.errors import ConfigError

MAX_VERSION_CHARS = 128


def checked_version(value: object) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_VERSION_CHARS):
        raise ValueError(f"A version must be text of 1 to {MAX_VERSION_CHARS} characters")
    return value


def split(weights: Mapping[str, float]) -> Callable[[SessionContext], str]:
    """A function for an agent's `version`, which gives each version its share of the sessions.

    A session keeps its version in every process. Raising a weight moves sessions only to that version.
    """
    for name, weight in weights.items():
        try:
            checked_version(name)
        except ValueError as error:
            raise ConfigError(f"split cannot use the name {name!r:.80}. {error}.") from None
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise ConfigError(f"The weight of {name!r} is {weight!r:.80}. Give a number that is 0 or more.")
    if not (shares := {name: weight for name, weight in sorted(weights.items()) if weight}):
        raise ConfigError('split needs a weight above 0, as in split({"v1": 9, "v2": 1}).')

    def version(ctx: SessionContext) -> str:
        # Weighted rendezvous hashing: each version draws a time for the session, and the earliest wins.
        return min(shares, key=lambda name: -math.log(_chance(ctx.session_id, name)) / shares[name])

    version.__qualname__ = f"split({shares})"  # An agent's digest knows a function by its name.
    return version


def _chance(session_id: str, version: str) -> float:
    """Above 0, and at most 1."""
    return (int.from_bytes(sha256(f"{session_id} {version}".encode()).digest()[:6]) + 1) / 2**48
