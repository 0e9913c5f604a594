"""Copying a whole namespace to a file while it runs, and back. `docs/storage.md` has the file's format."""
