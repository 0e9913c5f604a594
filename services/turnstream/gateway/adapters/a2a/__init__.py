"""A2A 1.0, for other agents. A context is a chat, and a task is one exchange in it."""
