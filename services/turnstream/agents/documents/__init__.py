"""Turning a file into what a model can read."""
