"""The `turnstream` command."""

from turnstream.cli.parser import main

__all__ = ["main"]
