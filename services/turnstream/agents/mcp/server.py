"""How to reach an MCP server. Declaring one needs no SDK."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from turnstream.secrecy import Secret, in_setting, names_a_secret
from turnstream.settings import Name, Seconds, Settings


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("Give the upper-case name of an environment variable, not its value")
    return name


_Variable = Annotated[str, AfterValidator(_variable_name)]


class McpServer(Settings):
    """A capability whose tools an MCP server provides, each named `<name>__<tool>`.

    Give `command` to run the server as a child process, or `url` for streamable HTTP. The child sees only a few
    basic variables such as PATH, those in `env`, and those that `pass_env` names. `token_env` names the variable
    that holds a bearer token. `approval` is true for all tools, or lists some by the server's own names for them.
    """

    name: Name
    command: str | None = None
    args: Sequence[str] = Field(default=(), repr=False)
    cwd: str | Path | None = None
    env: Mapping[str, str] = Field(default={}, repr=False)
    pass_env: Sequence[_Variable] = ()
    url: str | None = Field(default=None, repr=False)
    token_env: _Variable | None = None
    instructions: str = ""
    timeout_s: Seconds = 300
    approval: bool | list[str] = False
    approval_timeout_s: Seconds | None = None

    _referenced_variables: frozenset[str] = frozenset()
    """The variables that a configuration file filled into these settings. They are treated as secrets."""

    def _secrets(self) -> Iterator[Secret]:
        yield Secret(os.environ.get(self.token_env or "", ""))
        yield from in_setting("url", self.url or "")  # Some servers take their token as a part of the path.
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
        if self.command and self.token_env:
            raise ValueError("token_env goes with url. Use pass_env to give a child process a secret")
        return self
