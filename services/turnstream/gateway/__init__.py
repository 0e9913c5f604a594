"""HTTP and server-sent events, as a mapping onto the NATS commands."""

from turnstream.gateway.app import gateway

__all__ = ["gateway"]
