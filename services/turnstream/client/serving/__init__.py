"""Serving tools from the caller's process."""
