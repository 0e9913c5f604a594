"""The fanout service: fills the feed, and serves HTTP."""

from turnstream.fanout.service import serve_fanout

__all__ = ["serve_fanout"]
