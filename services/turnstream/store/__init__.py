"""Sessions on JetStream. `docs/storage.md` has the stored format.

From the bottom up: `streams` speaks to the server; `blobs`, `catalog`, `queues` and `feed` are the shared streams; a
`Chain` is one session's commits, wherever they lie; and a `SessionLog` folds a chain and appends to it.
"""

from turnstream.store.store import Store

__all__ = ["Store"]
