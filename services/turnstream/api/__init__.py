"""The api service: answers commands, and sweeps up after crashes."""

from turnstream.api.service import serve_api

__all__ = ["serve_api"]
