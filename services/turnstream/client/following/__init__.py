"""A session's events in order, from the live subjects and the log."""
