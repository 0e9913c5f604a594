"""The Python client. It speaks to the services over NATS, and needs only `protocol`."""

from turnstream.bus.connection import NatsOptions
from turnstream.client.client import Client, connect
from turnstream.client.feed.reader import Feed
from turnstream.client.session import InputQueue, Session
from turnstream.client.values import (
    CancellationToken,
    Input,
    RunCancelled,
    RunControls,
    RunFailed,
    RunResult,
    SessionView,
)

__all__ = [
    "CancellationToken",
    "Client",
    "Feed",
    "Input",
    "InputQueue",
    "NatsOptions",
    "RunCancelled",
    "RunControls",
    "RunFailed",
    "RunResult",
    "Session",
    "SessionView",
    "connect",
]
