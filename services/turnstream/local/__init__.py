"""A private nats-server on loopback, shared by every process that names the same data folder."""

from turnstream.local.server import local_server

__all__ = ["local_server"]
