"""A model as it is configured."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
    field_validator,
    model_validator,
)

from turnstream.protocol.messages import ThinkingLevel
from turnstream.settings import ListOf, Settings

Api = Literal["anthropic-messages", "openai-chat", "openai-responses"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_VENDORS = {
    "anthropic-messages": ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "openai-chat": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "openai-responses": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
}
VENDOR_KEY_VARIABLES = frozenset(variable for _, variable in _VENDORS.values())

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def fits_a_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("must be the name of an environment variable, such as MY_KEY, not the key itself")
    return name


_Variable = Annotated[str, AfterValidator(_variable_name)]
_NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Table(Settings):
    # A refused value may be a key pasted in the wrong place, so errors do not quote it.
    model_config = ConfigDict(hide_input_in_errors=True, allow_inf_nan=False)


class _Rates(_Table):
    input: _NotNegative
    output: _NotNegative
    cache_read: _NotNegative | None = None
    cache_write: _NotNegative | None = None


class PriceTier(_Rates):
    """The rates of a whole call whose prompt, with its cached tokens, is longer than `above_tokens`."""

    above_tokens: Annotated[int, Field(gt=0)]


class Price(_Rates):
    """What a million tokens cost, in any one currency. Cached tokens with no price of their own count as `input`."""

    tiers: Annotated[Sequence[PriceTier], AfterValidator(tuple)] = ()

    @field_validator("tiers")
    @classmethod
    def _distinct(cls, tiers: Sequence[PriceTier]) -> Sequence[PriceTier]:
        if len({tier.above_tokens for tier in tiers}) < len(tiers):
            raise ValueError("must each have another above_tokens")
        return tiers


class Model(_Table):
    """A `[models.NAME]` table. A file names the variable that holds the key; only Python may give `api_key` itself."""

    api: Api
    id: Annotated[str, Field(min_length=1)]
    base_url: Annotated[str, Field(repr=False)] = ""
    api_key_env: _Variable | None = None
    api_key: SecretStr | str | None = None
    context_window: Annotated[int, Field(gt=0)] = 128_000
    max_tokens: Annotated[int, Field(gt=0)] = 16_384
    reasoning: bool = False
    images: bool = True
    pdf: bool | None = None  # Unset, it is as `images`.
    stall_timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600
    efforts: Annotated[ListOf[Effort], Field(min_length=1)] = ("low", "medium", "high")
    thinking_mode: Literal["adaptive", "enabled"] | None = None
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = "max_completion_tokens"
    temperature: _NotNegative | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    extra_body: dict[str, JsonValue] = Field(default_factory=dict, repr=False)
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    header_env: dict[str, _Variable] = Field(default_factory=dict)
    max_concurrent: Annotated[int, Field(gt=0)] | None = None
    price: Price | None = None

    def __hash__(self) -> int:
        return hash((self.api, self.id, self.base_url))  # Pydantic's own hash would fail on the dicts.

    @model_validator(mode="before")
    @classmethod
    def _vendor_defaults(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not (vendor := _VENDORS.get(str(table.get("api")))):
            return table
        url, variable = vendor
        # The vendor's key goes to the vendor alone, unless the table names it.
        at_vendor = str(table.get("base_url", url)).rstrip("/") == url
        return {"base_url": url, "api_key_env": variable if at_vendor else None} | table

    @field_validator("base_url")
    @classmethod
    def _http_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("must be an http:// or https:// URL, such as http://127.0.0.1:8080/v1")
        return url

    @field_validator("api_key")
    @classmethod
    def _secret(cls, key: SecretStr | str | None) -> SecretStr | None:
        if key is None:
            return None
        text = (key if isinstance(key, str) else key.get_secret_value()).strip()
        if not (text and fits_a_header(text)):
            raise ValueError("is empty, or holds characters that no API key has. Give the key alone")
        return SecretStr(text)

    @field_validator("headers", "header_env")
    @classmethod
    def _sendable_headers(cls, table: dict[str, str]) -> dict[str, str]:
        headers = {name.lower(): value.strip() for name, value in table.items()}
        if not (all(map(_HEADER_NAME.fullmatch, headers)) and all(map(fits_a_header, headers.values()))):
            raise ValueError('must give each header a name such as "x-team", and a value in printable ASCII')
        if headers.keys() & {"content-length", "transfer-encoding"}:
            raise ValueError("cannot set content-length or transfer-encoding, which depend on the request")
        return headers

    @field_validator("extra_body")
    @classmethod
    def _leaves_the_conversation_alone(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if body.keys() & {"messages", "input", "stream"}:
            raise ValueError("cannot set messages, input or stream, which turnstream has to write itself")
        return body

    def key(self) -> str:
        if isinstance(self.api_key, SecretStr):
            return self.api_key.get_secret_value()
        return read_variable(self.api_key_env) if self.api_key_env else ""

    def _secret_variables(self) -> list[str]:
        """The environment variables that hold this model's secrets."""
        return [*filter(None, [self.api_key_env]), *self.header_env.values()]

    def missing_key(self) -> str | None:
        """Why this model cannot be called, and the remedy; None if it has its secrets or needs none."""
        needed = {variable: f"the header {name}" for name, variable in self.header_env.items()}
        if self.api_key_env and not self.api_key:
            needed[self.api_key_env] = "an API key"
        for variable, what in needed.items():
            if not (value := read_variable(variable)):
                return f"The model {self.id} needs {what}. Set {variable} where turnstream runs, and start it again."
            if not fits_a_header(value):
                return f"{variable} holds characters that no API key has. Set it to the key alone."
        return None

    def effort(self, level: ThinkingLevel) -> Effort | None:
        """The nearest of this model's efforts, or None to leave the choice to the server."""
        return nearest_effort(level, self.efforts) if self.reasoning else None


def nearest_effort(level: ThinkingLevel, efforts: Sequence[Effort]) -> Effort | None:
    if not efforts:
        return None
    if level == "off":
        return "none" if "none" in efforts else None
    rank = get_args(Effort).index
    return min(efforts, key=lambda effort: (effort == "none", abs(rank(effort) - rank(level)), rank(effort)))


def read_variable(variable: str) -> str:
    return os.environ.get(variable, "").strip()
