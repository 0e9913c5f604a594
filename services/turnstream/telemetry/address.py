"""The address that HTTP is served on."""

import socket
from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from turnstream.protocol.errors import ConfigError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port is not None and parts.netloc == text and "@" not in text:
                return cls(parts.hostname, parts.port)
        raise ConfigError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8080.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        try:
            listener = socket.create_server(self, family=socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        except (OSError, TypeError) as error:  # The latter for a name that IDNA cannot encode.
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise ConfigError(
                f"Cannot serve HTTP on {self}: {cause}. Choose an address of this machine and a free port."
            ) from None
        # Connections inherit it. asyncio sets it only on sockets that it made, and without it a delta can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
