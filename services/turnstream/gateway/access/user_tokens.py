"""User tokens: what a browser or another agent holds to reach its own user's chats and memory, and nothing else."""

import hmac
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jwt
import msgspec

from turnstream.gateway.access.tokens import AUDIENCE, SECRET_REMEDY, Unauthenticated, read_secret, verified_claims
from turnstream.protocol.commands import Label
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.http import DEFAULT_TOKEN_TTL_S, Minted, MintUserToken, UserName, ViewName
from turnstream.protocol.views import FULL, View
from turnstream.protocol.wire import JsonObject, Wire, clip


class _Claims(Wire, frozen=True, kw_only=True):
    user: UserName
    agents: list[str]
    exp: float
    tenant: Label | None = None
    allow: list[str] | None = None
    view: ViewName | None = None


@dataclass(frozen=True)
class User:
    """The holder of the main token is the user with no name."""

    name: str | None = None
    tenant: str | None = None
    may_approve: bool = True
    view: View = FULL
    expires_at_s: float = float("inf")

    def key_prefix(self, agent: str) -> str:
        """A session's key is this and the chat's id. No choice of names makes two users' keys the same."""
        return f"chat/{agent}/{(self.name or '').replace('%', '%25').replace('/', '%2F')}/"

    agents: Sequence[str] = ()


def user_token(
    user: str,
    agents: Sequence[str],
    *,
    tenant: str | None = None,
    allow: Sequence[Literal["approve"]] | None = None,
    view: ViewName | None = None,
    ttl_s: int = DEFAULT_TOKEN_TTL_S,
    secret: str | None = None,
) -> str:
    """A token for this user's chats with these agents. It needs no server.

    `secret` is the gateway's main token, and by default $TURNSTREAM_HTTP_TOKEN.
    """
    if not (secret := secret or read_secret()):
        raise ConfigError(f"There is no main token to sign with. {SECRET_REMEDY}")
    fields = {"user": user, "agents": agents, "tenant": tenant, "allow": allow, "view": view, "ttlS": ttl_s}
    return mint(secret, fields).token


def mint(secret: str | None, fields: JsonObject) -> Minted:
    """`fields` are those of `MintUserToken`, as they came from outside."""
    if secret is None:
        raise CommandError("invalid_request", f"There is no main token to sign with. {SECRET_REMEDY}")
    try:
        wanted = msgspec.convert(fields, MintUserToken)
    except msgspec.ValidationError as error:
        remedy = 'Give a user and a list of agents, and if you like tenant, ttlS, allow ["approve"] and view.'
        raise CommandError("invalid_request", f"{clip(str(error), 300)}. {remedy}") from None
    expires_at_s = int(time.time()) + wanted.ttl_s
    claims = {name: value for name, value in wanted.raw.items() if name != "ttlS"}
    token = jwt.encode(claims | {"exp": expires_at_s, "aud": AUDIENCE}, secret, "HS256")
    return Minted(token=token, expires_at=expires_at_s * 1000)


def authenticate(secret: str | None, token: str | None, agent: str | None) -> User:
    """`agent` is the one that the route is for, if it is for one."""
    if secret is None:
        if token and names_a_user(token):  # Ignoring it would give all users the same chats.
            raise Unauthenticated(f"The gateway has no main token to check a user token with. {SECRET_REMEDY}")
        return User()
    if not token:
        raise Unauthenticated("A user token is needed. Send it as `Authorization: Bearer TOKEN`.")
    if hmac.compare_digest(token.encode(), secret.encode()):
        return User()
    fields = verified_claims(secret, token)
    if "user" not in fields and "sub" in fields:
        raise CommandError("forbidden", "A session token does not open this route. Mint a user token.")
    try:
        claims = msgspec.convert(fields, _Claims)
    except msgspec.ValidationError as error:
        raise Unauthenticated(f"The token's claims are not valid: {error}. Give user, agents, exp and aud.") from None
    if fields.get("aud") not in (AUDIENCE, [AUDIENCE]):
        raise Unauthenticated(f'A user token needs the claim "aud": "{AUDIENCE}". Mint one that has it.')
    if agent is not None and agent not in claims.agents:
        raise CommandError("forbidden", f"The token is not for the agent {agent[:80]!r}. Mint one that lists it.")
    may_approve = "approve" in (claims.allow or ())
    view = View(claims.view or "log", may_approve)
    return User(claims.user, claims.tenant, may_approve, view, claims.exp, claims.agents)


def names_a_user(token: str) -> bool:
    try:
        return "user" in jwt.decode(token, options={"verify_signature": False})
    except jwt.InvalidTokenError:
        return False
