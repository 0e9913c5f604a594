"""Which files a customer's token reaches: it reads `/outputs` and `/uploads`, and changes only `/uploads`.

A path is cleaned before it is checked, in the same way as the api service cleans it before it acts.
"""

from collections.abc import Awaitable, Callable

from turnstream.client import Client
from turnstream.gateway.access import tokens, user_tokens
from turnstream.gateway.access.permissions import permissions_of
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import CONTENT_REF, CUSTOMERS_FOLDERS, OUTPUTS, UPLOADS, clean_path, clean_prefix
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.wire import JsonObject

Send = Callable[[JsonObject], Awaitable[JsonObject]]

_OF_A_USER = permissions_of(["read_file", "list_files", "write_file", "delete_file"])


async def authenticate(client: Client, secret: str | None, token: str | None, session_id: str) -> tokens.Grant:
    """For the routes of files, which a user token opens too, if the session is one of that user's chats."""
    if not (secret and token and user_tokens.names_a_user(token)):
        return tokens.authenticate(secret, token)
    tokens.verified_claims(secret, token)
    try:
        state = await client.request("get_state", {}, session_id)
    except CommandError as error:
        raise (_not_the_users() if error.code == "not_found" else error) from None
    key = state.get("key", "")
    agent = key.removeprefix("chat/").partition("/")[0]
    try:
        user = user_tokens.authenticate(secret, token, agent)
    except tokens.Unauthenticated:
        raise
    except CommandError:
        raise _not_the_users() from None
    if not key.startswith(user.key_prefix(agent)) or state.get("tenant") != user.tenant:
        raise _not_the_users()
    view_name = None if user.view.kind == "log" else user.view.kind
    return tokens.Grant(session_id, False, user.expires_at_s, _OF_A_USER, user.name, view_name)


def check_path(grant: tokens.Grant, command: str, path: str) -> None:
    if grant.view.kind == "full":
        return
    if not clean_path(path).startswith(CUSTOMERS_FOLDERS if command == "read_file" else f"{UPLOADS}/"):
        raise _out_of_reach()


def check_ref(grant: tokens.Grant, ref: str) -> None:
    """A blob does not tell which folder its file is in."""
    if grant.view.kind != "full" and ref.startswith(CONTENT_REF):
        raise _out_of_reach()


async def list_files(grant: tokens.Grant, body: JsonObject, send: Send) -> JsonObject:
    """Each folder is asked for apart, since a page of all files would name a hidden one in its cursor."""
    if grant.view.kind == "full" or not isinstance(prefix := body.get("prefix", "/"), str):
        return await send(body)
    prefix = clean_prefix(prefix)
    within = [max(prefix, one, key=len) for one in CUSTOMERS_FOLDERS if one.startswith(prefix[: len(one)])]
    if not within:
        raise _out_of_reach()
    first = await send(body | {"prefix": within[0]})
    if len(within) == 1 or "cursor" in first:
        return first
    second = await send(body | {"prefix": within[1], "seq": first["seq"]})
    files, limit = first["files"] + second["files"], min(body.get("limit", MAX_PAGE), MAX_PAGE)
    if len(files) <= limit:
        return second | {"files": files}
    return second | {"files": files[:limit], "cursor": f"{first['seq']}:{files[limit - 1]['path']}"}


def _out_of_reach() -> CommandError:
    return CommandError(
        "forbidden", f"The token reads only {OUTPUTS} and {UPLOADS}, and changes only {UPLOADS}. Use the main token."
    )


def _not_the_users() -> CommandError:
    """The same whether or not the session exists."""
    return CommandError("not_found", "This user has no such chat. Check the address, and the token's `agents`.")
