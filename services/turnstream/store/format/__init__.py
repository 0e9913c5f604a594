"""The stored form of a commit and of an export. No I/O."""
