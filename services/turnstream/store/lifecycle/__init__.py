"""How a session's log comes to be, moves between a stream and the archive, and is erased."""
