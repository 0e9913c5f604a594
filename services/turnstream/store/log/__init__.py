"""One session's log: its chain of commits, and the state that they fold to."""
