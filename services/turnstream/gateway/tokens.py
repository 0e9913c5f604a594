"""The main token, the session tokens that it signs, and what each allows."""

import hmac
import os
import time
from dataclasses import dataclass

import jwt
import msgspec

from turnstream.protocol.commands import READ_ONLY_COMMANDS
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.http import Minted, MintToken
from turnstream.protocol.wire import JsonObject, Wire

SECRET_VARIABLE = "TURNSTREAM_HTTP_TOKEN"
SECRET_REMEDY = f"Set {SECRET_VARIABLE} to a secret, such as the output of `openssl rand -hex 32`."

# Whoever holds a session token can try guesses at the secret offline.
_MIN_SECRET_CHARS = 32

# Each reaches past the session. An uploaded request (`put_blob`, `ref`) would hide its fields from this check.
_MAIN_ONLY_COMMANDS = frozenset({"fork", "republish", "bash", "put_blob", "tokens"})
# A token that was minted before these existed must not gain them.
_MAIN_ONLY_COMMANDS |= {"restore_withheld", "resolve", "retry", "schedule", "unschedule"}
_MAIN_ONLY_COMMANDS |= {"set_instructions", "set_metadata", "set_agent", "get_request"}
_MAIN_ONLY_FIELDS = ("includeForks", "agent", "guest", "ref", "args", "tools", "outputSchema", "instructions", "files")


class Unauthenticated(CommandError):
    """The caller has shown no valid token."""

    def __init__(self, message: str) -> None:
        super().__init__("forbidden", message)


class _Claims(Wire, frozen=True, kw_only=True):
    sub: str
    exp: float
    read_only: bool  # Required, so that a misspelt claim cannot grant writing.


@dataclass(frozen=True)
class Grant:
    """What a caller may do: everything, unless confined to a session."""

    session_id: str | None = None
    read_only: bool = False
    expires_at_s: float = float("inf")

    def check_command(self, command: str, session_id: str | None) -> None:
        if self.session_id is None:
            return
        if session_id is None or command in _MAIN_ONLY_COMMANDS:
            raise CommandError("forbidden", f"A session token does not allow {command}. Use the main token.")
        if session_id != self.session_id:
            raise CommandError("forbidden", "The token is for another session. Mint one for this session.")
        if self.read_only and command not in READ_ONLY_COMMANDS:
            raise CommandError("forbidden", "The token is read-only. Mint one with readOnly false.")

    def check_fields(self, command: str, body: JsonObject) -> None:
        if self.session_id is None or command in READ_ONLY_COMMANDS:
            return
        for name in _MAIN_ONLY_FIELDS:
            if body.get(name) not in (None, False) and (command, name) != ("execute_command", "args"):
                raise CommandError("forbidden", f"A session token does not allow `{name}`. Use the main token.")


def read_secret() -> str | None:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if secret and (len(secret) < _MIN_SECRET_CHARS or not (secret.isascii() and secret.isprintable())):
        raise ConfigError(f"The main token needs {_MIN_SECRET_CHARS} or more ASCII characters. {SECRET_REMEDY}")
    return secret or None


def mint(secret: str, session_id: str, request: MintToken) -> Minted:
    expires_at_s = int(time.time()) + request.ttl_s
    claims = {"sub": session_id, "exp": expires_at_s, "readOnly": request.read_only}
    return Minted(token=jwt.encode(claims, secret, "HS256"), expires_at=expires_at_s * 1000)


def authenticate(secret: str | None, token: str | None) -> Grant:
    if secret is None:
        return Grant()
    if not token:
        raise Unauthenticated("A token is needed. Send it as `Authorization: Bearer TOKEN` or as `?token=TOKEN`.")
    if hmac.compare_digest(token.encode(), secret.encode()):
        return Grant()
    try:
        # Libraries add `iat` unasked, and the minting host's clock may be a little ahead.
        claims = msgspec.convert(jwt.decode(token, secret, ["HS256"], {"verify_iat": False}), _Claims)
    except jwt.ExpiredSignatureError:
        raise Unauthenticated("The token has expired. Mint a new one.") from None
    except jwt.InvalidTokenError:
        raise Unauthenticated("The token is not valid. Use the main token, or one minted with it.") from None
    except msgspec.ValidationError as error:
        raise Unauthenticated(f"The token's claims are not valid: {error}. Give sub, exp and readOnly.") from None
    return Grant(claims.sub, claims.read_only, claims.exp)
