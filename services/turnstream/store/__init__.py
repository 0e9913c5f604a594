"""Sessions on JetStream. `docs/storage.md` has the stored format.

`Store` puts the layers together. Each imports only those below it:

    lifecycle   create, archive, wake, delete, import and rebuild a session
    log         one session's commits, and the state that they fold to
    tables      the streams that all sessions share
    format      the bytes of a commit
    jetstream   calls to the server
"""

from turnstream.store.store import Store

__all__ = ["Store"]
