"""The main token, the session tokens that it signs, and what each allows."""

import hmac
import os
import time
from dataclasses import dataclass, field

import jwt
import msgspec

from turnstream.gateway.access.permissions import CHANGE_INPUTS, PAST_ANY_VIEW, Permissions, check_allow, permissions_of
from turnstream.protocol.commands import READ_ONLY_COMMANDS, SESSION_COMMANDS, Label
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.http import Minted, MintToken, ViewName
from turnstream.protocol.views import FULL, View
from turnstream.protocol.wire import JsonObject, Wire

SECRET_VARIABLE = "TURNSTREAM_HTTP_TOKEN"
SECRET_REMEDY = f"Set {SECRET_VARIABLE} to a secret, such as the output of `openssl rand -hex 32`."

AUDIENCE = "turnstream"
SESSION_AUDIENCE = "turnstream-session"
"""A gateway of 0.2 refuses a token with this `aud`. It would let the token do more than its claims now allow."""

WATCH = "the event stream"
"""Stands where a command's name would. Every token of a session may watch it."""

VIA_TOKEN = "viaToken"
"""The key of metadata that tells a token's input from the backend's, when neither has an actor."""

# Whoever holds a session token can try guesses at the secret offline.
_MIN_SECRET_CHARS = 32
_RECORDED_REQUEST = '{"type":"_request",'


class Unauthenticated(CommandError):
    """The caller has shown no valid token."""

    def __init__(self, message: str) -> None:
        super().__init__("forbidden", message)


class _Claims(Wire, frozen=True, kw_only=True):
    sub: str
    exp: float
    read_only: bool  # Required, so that a misspelt claim cannot grant writing.
    allow: list[str] | None = None
    actor: Label | None = None
    view: ViewName | None = None


@dataclass(frozen=True)
class Grant:
    """What a caller may do: everything, unless confined to a session."""

    session_id: str | None = None
    read_only: bool = False
    expires_at_s: float = float("inf")
    permissions: Permissions = field(default_factory=dict)
    actor: str | None = None
    view_name: ViewName | None = None

    @property
    def view(self) -> View:
        if self.session_id is None:
            return FULL
        return View(self.view_name or "log", "approve" in self.permissions and not self.read_only, self.actor)

    def check_command(self, command: str, session_id: str | None) -> None:
        if self.session_id is None:
            return
        if session_id not in (None, self.session_id):
            raise CommandError("forbidden", "The token is for another session. Mint one for this session.")
        if session_id and command == WATCH:
            return
        passes_the_view = self.view_name == "chat" and command in PAST_ANY_VIEW
        if session_id is None or command not in self.permissions or passes_the_view:
            raise _not_allowed(command)
        if self.read_only and command not in READ_ONLY_COMMANDS:
            raise CommandError("forbidden", "The token is read-only. Mint one with readOnly false.")

    def check_fields(self, command: str, body: JsonObject) -> None:
        """A field that this gateway does not know is refused too, since a newer api service might act on it."""
        if self.session_id is None:
            return
        known = SESSION_COMMANDS[command].__struct_encode_fields__
        for name in body.keys() - self.permissions[command]:
            if name not in known and name != "ref":
                takes = ", ".join(known) or "no fields"
                raise CommandError("invalid_request", f"There is no field `{name[:80]}`. `{command}` takes {takes}.")
            if body[name] is not None and body[name] is not False and (name, body[name]) != ("queue", "keep"):
                raise _not_allowed(f"{command}.{name}")
        if isinstance(metadata := body.get("metadata"), dict) and "childId" in metadata:
            raise CommandError("forbidden", "The key `childId` marks a sub-agent's report. Give yours another name.")

    def check_reply(self, command: str, reply: JsonObject) -> None:
        """Stored commits would give away what `get_request` keeps for the main token."""
        if self.session_id and command == "get_commits" and any(_RECORDED_REQUEST in one for one in reply["commits"]):
            raise CommandError("forbidden", "These commits hold recorded requests. Use the main token, or get_events.")

    def as_own(self, command: str, body: JsonObject) -> JsonObject:
        """The body with the token's own actor, or with none, whatever the caller wrote."""
        if self.session_id is None:
            return body
        fields, own = self.permissions[command], {name: value for name, value in body.items() if name != "actor"}
        if self.actor:
            return own | {"actor": self.actor} if "actor" in fields else own
        metadata = own.get("metadata") or {}
        if "metadata" in fields and isinstance(metadata, dict) and self.permissions.keys() & CHANGE_INPUTS:
            own["metadata"] = metadata | {VIA_TOKEN: True}
        return own

    def owns(self, sent: JsonObject) -> bool:
        """Whether this input or timer is the token's. All tokens of a session that have no actor count as one."""
        return sent.get("actor") == self.actor and bool(self.actor or sent.get("metadata", {}).get(VIA_TOKEN))


def _not_allowed(name: str) -> CommandError:
    return CommandError("forbidden", f"The token does not allow `{name[:80]}`. Use the main token, or one that does.")


def read_secret() -> str | None:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if secret and (len(secret) < _MIN_SECRET_CHARS or not (secret.isascii() and secret.isprintable())):
        raise ConfigError(f"The main token needs {_MIN_SECRET_CHARS} or more ASCII characters. {SECRET_REMEDY}")
    return secret or None


def mint(secret: str, session_id: str, request: MintToken) -> Minted:
    check_allow(request.allow or ())
    expires_at_s = int(time.time()) + request.ttl_s
    claims = {name: value for name, value in request.raw.items() if name != "ttlS"}
    claims |= {"sub": session_id, "exp": expires_at_s, "readOnly": request.read_only, "aud": SESSION_AUDIENCE}
    return Minted(token=jwt.encode(claims, secret, "HS256"), expires_at=expires_at_s * 1000)


def authenticate(secret: str | None, token: str | None) -> Grant:
    if secret is None:
        return Grant()
    if not token:
        raise Unauthenticated("A token is needed. Send it as `Authorization: Bearer TOKEN` or as `?token=TOKEN`.")
    if hmac.compare_digest(token.encode(), secret.encode()):
        return Grant()
    fields = verified_claims(secret, token)
    if "user" in fields and "aud" in fields:
        raise CommandError("forbidden", "A user token opens only the routes for front ends. Mint a session token.")
    if fields.get("aud") not in (None, SESSION_AUDIENCE, [SESSION_AUDIENCE], AUDIENCE, [AUDIENCE]):
        raise Unauthenticated(f'The token is for another audience. Mint one with "aud": "{SESSION_AUDIENCE}".')
    try:
        claims = msgspec.convert(fields, _Claims)
    except msgspec.ValidationError as error:
        raise Unauthenticated(f"The token's claims are not valid: {error}. Give sub, exp and readOnly.") from None
    return Grant(claims.sub, claims.read_only, claims.exp, permissions_of(claims.allow), claims.actor, claims.view)


def verified_claims(secret: str, token: str) -> JsonObject:
    """The claims of a token that the secret has signed, and that has not expired. The caller checks its `aud`."""
    try:
        # Libraries add `iat` unasked, and the minting host's clock may be a little ahead.
        return jwt.decode(token, secret, ["HS256"], {"verify_iat": False, "verify_aud": False})
    except jwt.ExpiredSignatureError:
        raise Unauthenticated("The token has expired. Mint a new one.") from None
    except jwt.InvalidTokenError:
        raise Unauthenticated("The token is not valid. Use the main token, or one minted with it.") from None
