"""Every event of a session."""

from turnstream.protocol.events import *  # noqa: F403
