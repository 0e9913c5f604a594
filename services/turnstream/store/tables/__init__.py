"""The streams that all sessions of a namespace share."""
