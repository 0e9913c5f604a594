"""The client without `await`. Its methods are made from those of the async classes, and so is `classes.pyi`."""

import functools
from types import GenericAlias

from turnstream.client.client import Client, connect
from turnstream.client.feed.reader import Feed
from turnstream.client.session import InputQueue, Session
from turnstream.client.sync.blocking import Blocking, Portal
from turnstream.folders.files import SyncFiles


def _attribute(name):
    return property(lambda self: getattr(self._made, name))


class SyncClient(Blocking, wraps=Client):
    """`Client` without `await`. Any thread may use it, and so may a process that is forked later."""

    namespace = _attribute("namespace")

    def close(self):
        """Close this process's connection. Runs go on."""
        Portal.current().wait(self._connection.close)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class SyncSession(Blocking, wraps=Session):
    """`Session` without `await`."""

    id, created = _attribute("id"), _attribute("created")

    @property
    def files(self):
        async def with_files(use):
            return await use((await self._wrapped()).files)

        return SyncFiles(lambda use: Portal.current().wait(lambda: with_files(use)))

    def __repr__(self):
        return f"<SyncSession {self.id}>"


class SyncInputQueue(Blocking, wraps=InputQueue):
    """`InputQueue` without `await`."""


class SyncFeed(Blocking, wraps=Feed):
    """`Feed`, for `for` and `with`."""

    hash = _attribute("hash")
    __class_getitem__ = classmethod(GenericAlias)

    def __iter__(self):
        return self._call("__aiter__")

    def __enter__(self):
        return self._call("__aenter__")

    def __exit__(self, *error):
        self._call("__aexit__", *error)


@functools.wraps(connect, assigned=())
def connect_sync(*args, **options):
    """As `connect`, for Django, Flask, Celery and scripts. Keep one for the life of the process, or use `with`."""
    return SyncClient._connected(lambda: connect(*args, **options))
