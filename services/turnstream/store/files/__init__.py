"""A session's own files, as folders over its log and its blobs.

- `blob_writer` stores bytes ahead of the commit that is to name them, and tidies up after it.
- `logged` shows the files of a state.
- `pending` is the folder of one tool call, whose changes wait for its result.
- `collector` drops the blobs whose writers died.
"""
