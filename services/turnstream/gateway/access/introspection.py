"""What a token allows, so that a page can leave out the controls that would be refused."""

from collections.abc import Callable
from typing import Any

from turnstream.gateway.access.tokens import Grant
from turnstream.protocol.commands import ROOT_COMMANDS, SESSION_COMMANDS
from turnstream.protocol.errors import CommandError
from turnstream.protocol.http import TokenInfo


def describe(grant: Grant) -> TokenInfo:
    """What a token allows. This uses the checks that requests go through, so the two cannot disagree."""
    commands = {
        name: [field for field in kind.__struct_encode_fields__ if _passes(grant.check_fields, name, {field: True})]
        for name, kind in (ROOT_COMMANDS | SESSION_COMMANDS).items()
        if _passes(grant.check_command, name, None if name in ROOT_COMMANDS else grant.session_id)
    }
    return TokenInfo(commands=commands, session_id=grant.session_id, actor=grant.actor, view=grant.view_name)


def _passes(check: Callable[[str, Any], object], command: str, subject: object) -> bool:
    try:
        check(command, subject)
    except CommandError:
        return False
    return True
