"""Answering one command, from its admission to its reply."""
