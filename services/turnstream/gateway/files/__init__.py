"""The routes of a session's files. The bytes are streamed both ways, so a replica holds little of any file."""
