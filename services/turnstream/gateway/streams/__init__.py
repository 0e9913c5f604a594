"""A session's events, as server-sent events for many watchers."""
