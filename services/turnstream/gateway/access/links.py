"""Links to files. A browser sends no header with a link, so each has a token that opens its file alone."""

import re
import time
from dataclasses import dataclass
from hashlib import sha256
from urllib.parse import quote, urlencode

import jwt

from turnstream.gateway.access.tokens import verified_claims
from turnstream.protocol.errors import CommandError
from turnstream.protocol.http import DEFAULT_TOKEN_TTL_S

_AUDIENCE = "turnstream-file"
_LINK = re.compile(r"https?://[^?]+?/v1/sessions/[\w-]+/files/.+")


@dataclass(frozen=True)
class Links:
    """Makes one caller's links, which expire with its token, or after an hour, since links get passed on and logged."""

    base_url: str
    secret: str | None
    expires_at_s: float

    def to(self, session_id: str, path: str, seq: int | None) -> str:
        """With `seq`, it leads to the file as it was then."""
        query = {} if seq is None else {"seq": str(seq)}
        if self.secret:
            expires_at_s = min(self.expires_at_s, time.time() + DEFAULT_TOKEN_TTL_S)
            claims = {"aud": _AUDIENCE, "sub": session_id, "exp": int(expires_at_s), "file": _digest(path, seq)}
            query["token"] = jwt.encode(claims, self.secret, "HS256")
        return f"{self.base_url}/v1/sessions/{session_id}/files{quote(path)}?{urlencode(query)}".removesuffix("?")


def is_link_token(token: str) -> bool:
    """Whether the token has the form of a link's. Its signature is not checked here."""
    try:
        return bool(jwt.decode(token, options={"verify_signature": False}).get("aud") == _AUDIENCE)
    except jwt.InvalidTokenError:
        return False


def check(secret: str, token: str, session_id: str, path: str, seq: int | None) -> None:
    claims = verified_claims(secret, token)
    if (claims.get("sub"), claims.get("file")) != (session_id, _digest(path, seq)):
        raise CommandError("forbidden", "The token is that of a link to another file. Use the link as it was given.")


def is_link(url: str) -> bool:
    return bool(_LINK.fullmatch(url))


def _digest(path: str, seq: int | None) -> str:
    return sha256(f"{seq}:{path}".encode()).hexdigest()[:32]
