"""The base of everything a user configures, and the wording of what is wrong with it."""

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import NAME


def _valid_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("Use 1 to 64 letters, digits, hyphens and underscores")
    return name


Name = Annotated[str, AfterValidator(_valid_name)]
Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86_400)]

# A setting that users give as a list, and that is kept as a tuple.
_Item = TypeVar("_Item")
if TYPE_CHECKING:
    ListOf = Sequence[_Item]
else:
    ListOf = tuple[_Item, ...]


class SettingsError(ConfigError, ValueError):
    """Says which keys are wrong, and never with what value: that may be a secret.

    It is a ValueError so that pydantic reports a nested table's mistakes under that table's key.
    """

    def __init__(self, owner: str, problems: list[tuple[str, str]]) -> None:
        self.problems = problems
        super().__init__(f"{owner}: " + " ".join(f"{key}: {text}" if key else text for key, text in problems))


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            owner = type(self).__name__ + (f" {fields['name']!r}" if "name" in fields else "")
            raise SettingsError(owner, problems_in(error, type(self).model_fields)) from None


def problems_in(error: ValidationError, known_keys: Iterable[str]) -> list[tuple[str, str]]:
    """Each mistake as a dotted key and a sentence."""
    problems = []
    for detail in error.errors(include_input=False):
        key = ".".join(map(str, detail["loc"]))
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, SettingsError):
            problems += [(f"{key}.{inner}".strip("."), text) for inner, text in cause.problems]
        elif detail["type"] == "extra_forbidden":
            problems.append((key, f"Unknown key. {suggestion(key, known_keys)}"))
        elif detail["type"] == "tuple_type":
            problems.append((key, "Give a list."))
        elif detail["type"] in ("dict_type", "model_type"):
            problems.append((key, "Give a table of keys and values."))
        else:
            problems.append((key, str(cause or detail["msg"]).rstrip(".") + "."))
    return problems


def suggestion(word: str, choices: Iterable[str]) -> str:
    if close := difflib.get_close_matches(word, choices := list(choices), n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Use one of: {', '.join(choices)}."


def repeated(names: Iterable[str]) -> str | None:
    """The first name that comes twice."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None
