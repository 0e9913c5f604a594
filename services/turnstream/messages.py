"""Messages and their content."""

from turnstream.protocol.messages import *  # noqa: F403
