"""What callers are told of a session."""
