"""The subjects and header names that clients use."""

import re
from dataclasses import dataclass

from turnstream.protocol.errors import ConfigError

DEFAULT_NAMESPACE = "turnstream"

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
"""What may stand as one token of a subject: a session id, or an agent's or tool's name."""

HASH_HEADER = "Turnstream-Hash"
"""On a feed message: the hash of the commit that holds the event."""

ERROR_HEADER = "Nats-Service-Error"
ERROR_CODE_HEADER = "Nats-Service-Error-Code"


@dataclass(frozen=True)
class Subjects:
    namespace: str = DEFAULT_NAMESPACE

    def __post_init__(self) -> None:
        # Lower case and no underscore, so that two namespaces never share a stream's name.
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,31}", self.namespace):
            raise ConfigError(
                f"The namespace {self.namespace!r} is not valid. "
                "Use up to 32 lower-case letters, digits and hyphens, beginning with a letter."
            )

    @property
    def feed_stream(self) -> str:
        return f"{self.namespace.upper()}_EVENTS"

    @property
    def restoring_stream(self) -> str:
        """The name of an empty stream that exists from the beginning of a restore to its end."""
        return f"{self.namespace.upper()}_RESTORING"

    @property
    def user_tokens(self) -> str:
        """Answered by the gateways, since only they hold the main token."""
        return f"{self.namespace}.gateway.user_token"

    def api(self, command: str, session_id: str | None = None) -> str:
        return f"{self.namespace}.api.{session_id}.{command}" if session_id else f"{self.namespace}.api.{command}"

    def feed(self, session_id: str = "*", event_type: str = "*") -> str:
        return f"{self.namespace}.events.{session_id}.{event_type}"

    def live(self, session_id: str = "*", event_type: str = "*") -> str:
        return f"{self.namespace}.live.{session_id}.{event_type}"

    def tool(self, name: str) -> str:
        return f"{self.namespace}.tools.{name}"

    def guest(self, session_id: str, token: str, tool_name: str | None = None) -> str:
        """Where a caller serves a guest that it passed by value: its definition, or one of its tools."""
        subject = f"{self.namespace}.guest.{session_id}.{token}"
        return f"{subject}.{tool_name}" if tool_name else subject
