"""What the api service does unasked: deadlines, effects, retention and the sweep."""
