"""`${VAR}` and `~` in an `[mcp]` table, as people copy them from other products' files."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

_REFERENCE = re.compile(
    r"\$\$\{|\$\{(?:env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\}|\$\{[^{}]*\}", re.ASCII
)
_BARE_NAME = re.compile(r"\$([A-Z_][A-Z0-9_]*)")
_NOT_SECRET = frozenset({"HOME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TERM", "TMPDIR", "USER"})


def expand(key: str, table: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """The table with its references filled in, and the names of the variables used that may hold secrets.

    A reference that cannot be filled in stays as it is, with a warning. It is no error, because services that start no
    MCP server read the same file, and because it may be meant for a shell that `command` starts.
    """
    used: set[str] = set()

    def filled(place: str, value: Any, variables: Mapping[str, Any]) -> Any:
        def replacement(found: re.Match[str]) -> str:
            name, default = found["name"], found["default"]
            if found[0] == "$${":
                return "${"
            if not name:
                log.warning("%s: A ${...} is passed on as it is. Write ${NAME} or ${NAME:-default}.", place)
            elif isinstance(text := variables.get(name), str) and (text or default is None):
                used.add(name)
                return text
            elif default is not None:
                return default
            else:
                log.warning("%s: ${%s} is passed on as it is, since %s is not set. Set it.", place, name, name)
            return found[0]

        if isinstance(value, list):
            return [filled(place, item, variables) for item in value]
        if not isinstance(value, str):
            return value  # McpServer says what is wrong with it.
        if (bare := _BARE_NAME.fullmatch(value)) and bare[1] in variables:
            log.warning(
                "%s: $%s is passed on as it is. For the variable's value, write ${%s}.", place, bare[1], bare[1]
            )
        if value == "~" or value.startswith("~/"):
            value = os.path.expanduser(value)
        return _REFERENCE.sub(replacement, value)

    result, own = dict(table), {}
    if isinstance(env := table.get("env"), dict):
        result["env"] = own = {name: filled(f"{key}.env.{name}", value, os.environ) for name, value in env.items()}
    if isinstance(headers := table.get("headers"), dict):
        result["headers"] = {name: filled(f"{key}.headers.{name}", text, os.environ) for name, text in headers.items()}
    for field in ("command", "args", "cwd", "url"):
        if field in table:
            result[field] = filled(f"{key}.{field}", table[field], {**os.environ, **own})
    return result, frozenset(used & os.environ.keys()) - _NOT_SECRET
