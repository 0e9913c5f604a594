"""What commands answer."""

from turnstream.protocol.replies import *  # noqa: F403
