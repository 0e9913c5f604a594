"""Erasing something from a stored log. `engine/redaction/` says what becomes of each record.

rewriting  copies the log to new segments, and puts them in place together with the `redacted` event
files      rewrites the content of files
leftovers  removes the old segments and every other copy, also after a crash
feed       replaces the events on the feed
"""
