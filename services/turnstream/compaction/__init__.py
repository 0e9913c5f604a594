"""The compaction service: writes the summaries of compactions and rewinds."""

from turnstream.compaction.service import serve_compaction

__all__ = ["serve_compaction"]
