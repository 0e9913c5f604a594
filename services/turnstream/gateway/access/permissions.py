"""Which commands and fields a session token may send, from the `Allow` that each command declares."""

from collections.abc import Iterable

from turnstream.protocol.commands import COMMANDS, Write
from turnstream.protocol.errors import CommandError

Permissions = dict[str, frozenset[str]]
"""The fields that may be sent, by command."""

_ALLOWS = {name: declared.tokens for name, declared in COMMANDS.items() if declared.tokens is not None}
_COMMANDS: Permissions = {
    name: frozenset(allow.fields.split()).union(
        Write.__struct_encode_fields__ if issubclass(COMMANDS[name].kind, Write) else ()
    )
    for name, allow in _ALLOWS.items()
}
_POWERS = [f"{name}.{field}" for name, allow in _ALLOWS.items() for field in allow.apart.split()]

WITHOUT_ALLOW = {name: _COMMANDS[name] for name, allow in _ALLOWS.items() if allow.by_default}
PAST_ANY_VIEW = frozenset(name for name, allow in _ALLOWS.items() if allow.past_any_view)
CHANGE_INPUTS = frozenset(name for name, allow in _ALLOWS.items() if allow.own_inputs)


def permissions_of(allow: Iterable[str] | None) -> Permissions:
    """A name that this version does not know grants nothing."""
    if allow is None:
        return WITHOUT_ALLOW
    granted: Permissions = {}
    for name in allow:
        if name in _COMMANDS or name in _POWERS:
            command, *field = name.split(".")
            granted[command] = granted.get(command, _COMMANDS[command]).union(field)
    return granted


def check_allow(allow: Iterable[str]) -> None:
    if unknown := [name for name in allow if name not in _COMMANDS and name not in _POWERS]:
        choices = ", ".join([*_COMMANDS, *_POWERS])
        raise CommandError("invalid_request", f"A token cannot allow {unknown[0][:80]!r}. Use some of: {choices}.")
