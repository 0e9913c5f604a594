"""What a caller's command does to a session, from its creation to its deletion."""
