"""A model as it is configured."""

import os
from abc import abstractmethod
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from turnstream.protocol.messages import ThinkingLevel
from turnstream.providers.draft import Draft
from turnstream.providers.request import ModelRequest

Api = Literal["anthropic-messages", "openai-chat", "openai-responses"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_VENDORS = {
    "anthropic-messages": ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "openai-chat": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "openai-responses": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
}
VENDOR_KEY_VARIABLES = frozenset(variable for _, variable in _VENDORS.values())


class Model(BaseModel):
    """A `[models.NAME]` table. It names the variable that holds the key, and never holds the key itself."""

    # A refused value may be a key pasted in the wrong place, so errors do not quote it.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    api: Api
    id: Annotated[str, Field(min_length=1)]
    base_url: Annotated[str, Field(repr=False)] = ""
    api_key_env: str | None = None
    context_window: Annotated[int, Field(gt=0)] = 128_000
    max_tokens: Annotated[int, Field(gt=0)] = 16_384
    reasoning: bool = False
    images: bool = True
    stall_timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600
    efforts: Annotated[tuple[Effort, ...], Field(min_length=1)] = ("low", "medium", "high")
    thinking_mode: Literal["adaptive", "enabled"] | None = None
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = "max_completion_tokens"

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

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not (name.isascii() and name.isidentifier()):
            raise ValueError("must be the name of an environment variable, such as MY_KEY, not the key itself")
        return name

    def key(self) -> str:
        return os.environ.get(self.api_key_env, "").strip() if self.api_key_env else ""

    def missing_key(self) -> str | None:
        """Why this model cannot be called, and the remedy; None if it has its key or needs none."""
        if self.api_key_env is None or self.key():
            return None
        return (
            f"The model {self.id} needs an API key. Set {self.api_key_env} where turnstream runs, and start it again."
        )

    def effort(self, level: ThinkingLevel) -> Effort | None:
        """The nearest effort that this model takes, or None to leave the choice to the server."""
        if not self.reasoning:
            return None
        if level == "off":
            return "none" if "none" in self.efforts else None
        rank = get_args(Effort).index
        return min(self.efforts, key=lambda effort: (effort == "none", abs(rank(effort) - rank(level)), rank(effort)))


class LocalModel(Model):
    """A model that answers in this process."""

    api: Literal["local"] = "local"  # type: ignore[assignment]  # No configuration file can name it.

    @abstractmethod
    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        """Write the answer with `draft.say`, `think` and `call`, or raise ModelError."""
