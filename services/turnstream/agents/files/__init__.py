"""What a model has of a workspace: six tools that work on any `Folder`, and the folder of skills.

- `tools` declares the six, and `reading`, `searching` and `changing` carry them out.
- `access` is what the worker gives them for one call.
- `texts` shows a file of any type as UTF-8 text, in which a place is a number of bytes.
"""
