"""Reading the feed: the logged events of every session."""
