"""Folders: one small interface behind which files of every kind lie, and what is built on it once.

- `folder` has the interface, and the table of mounts that makes one folder of several.
- `files` gives any folder the methods that users call, as `session.files` and `ctx.files`.
- `checkout` copies a folder to the disk, and its changes back.
- `chunks` has what is done to bytes on their way.

The folders themselves are with what they show: a session's own files in `store/files`, and as a client sees them in
`client/files.py`.
"""
