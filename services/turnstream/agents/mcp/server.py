"""How to reach an MCP server. Declaring one needs no SDK."""

import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PlainValidator, field_validator, model_validator

from turnstream.agents.calling.context import SessionContext
from turnstream.agents.calling.threads import accepts
from turnstream.secrecy import Secret, in_header, in_setting, names_a_secret
from turnstream.settings import Name, Seconds, Settings


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("Give the upper-case name of an environment variable, not its value")
    return name


_Variable = Annotated[str, AfterValidator(_variable_name)]


Headers = Mapping[str, str]
HeadersFunction = Callable[[SessionContext], Headers | Awaitable[Headers | None] | None]

MAX_HEADER_CHARS = 32_000


def checked_headers(given: object) -> Headers:
    """Raises ValueError, which never quotes a value. HTTP's own errors would."""
    if not isinstance(given, Mapping):
        raise ValueError(f'Give a table such as {{"Authorization": "Bearer ..."}}, not a {type(given).__name__}')
    headers = {}
    for name, value in given.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise ValueError("A header's name may hold only letters, digits and hyphens")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ValueError(f"The value of {name} must be one line of ASCII text")
        headers[name.lower()] = value.strip()
    if sum(len(name) + len(value) for name, value in headers.items()) > MAX_HEADER_CHARS:
        raise ValueError(f"Headers may have {MAX_HEADER_CHARS:,} characters in all. Send fewer")
    return headers


def secrets_in(headers: Headers) -> list[Secret]:
    return [secret for name, value in headers.items() for secret in in_header(name, value)]


def _as_headers(value: object) -> object:
    if callable(value) and not accepts(value, 1):
        raise ValueError("Give a table, or a function that takes (ctx)")
    return value if callable(value) else checked_headers(value)


class McpServer(Settings):
    """A capability whose tools an MCP server provides, each named `<name>__<tool>`.

    Give `command` to run the server as a child process, or `url` for streamable HTTP. The child sees only a few
    basic variables such as PATH, those in `env`, and those that `pass_env` names. `token_env` names the variable
    that holds a bearer token. `approval` is true for all tools, or lists some by the server's own names for them.

    `headers` may be a function, sync or async, of a `SessionContext`, so that each user signs in as themselves. With
    `on_demand`, the model is offered only those of the tools that it has found with `search_tools`.
    """

    name: Name
    command: str | None = None
    args: Sequence[str] = Field(default=(), repr=False)
    cwd: str | Path | None = None
    env: Mapping[str, str] = Field(default={}, repr=False)
    pass_env: Sequence[_Variable] = ()
    url: str | None = Field(default=None, repr=False)
    token_env: _Variable | None = None
    headers: Annotated[Headers | HeadersFunction, PlainValidator(_as_headers)] = Field(default={}, repr=False)
    on_demand: bool = False
    instructions: str = ""
    timeout_s: Seconds = 300
    approval: bool | list[str] = False
    approval_timeout_s: Seconds | None = None

    _referenced_variables: frozenset[str] = frozenset()
    """The variables that a configuration file filled into these settings. They are treated as secrets."""

    def _secrets(self) -> Iterator[Secret]:
        yield Secret(os.environ.get(self.token_env or "", ""))
        yield from in_setting("url", self.url or "")  # Some servers take their token as a part of the path.
        yield from () if callable(self.headers) else secrets_in(self.headers)
        for name in [*self.pass_env, *self._referenced_variables]:
            yield from in_setting(name, os.environ.get(name, ""))
        for name in filter(names_a_secret, self.env):
            yield from in_setting(name, self.env[name])

    @field_validator("url")
    @classmethod
    def _plain_http(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url):
            raise ValueError("Give an http:// or https:// address with no password in it, and use token_env to sign in")
        return url

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("Give either command, to run the server, or url, to connect to it")
        if self.url and (self.args or self.cwd or self.env or self.pass_env):
            raise ValueError("args, cwd, env and pass_env go with command, not with url")
        if self.token_env and not callable(self.headers) and "authorization" in self.headers:
            raise ValueError("token_env sets the Authorization header too. Give only one of them")
        if self.command and (self.token_env or self.headers):
            raise ValueError("token_env and headers go with url. Use pass_env to give a child process a secret")
        return self
