"""All of a namespace's shared streams, behind one object."""

import asyncio
from typing import Any

from turnstream.bus.streams import Streams
from turnstream.store.names import Names, Shared
from turnstream.store.tables.blobs import Blobs
from turnstream.store.tables.catalog import Catalog
from turnstream.store.tables.contents import Contents
from turnstream.store.tables.feed import Feed
from turnstream.store.tables.file_bytes import FileBytes
from turnstream.store.tables.index import Index
from turnstream.store.tables.pending_deletes import PendingDeletes
from turnstream.store.tables.reminders import Reminders
from turnstream.store.tables.spend import Spend
from turnstream.store.tables.transfers import Transfers

_HOUR_NS = 3_600 * 10**9
_STREAM_SETTINGS: dict[Shared, dict[str, Any]] = {
    "catalog": {"max_msgs_per_subject": 1},
    "index": {"max_msgs_per_subject": 1},
    "registry": {"max_msgs_per_subject": 1},
    "blobs": {"max_msgs_per_subject": 1},
    "requests": {"max_msgs_per_subject": 1, "max_age": 24 * _HOUR_NS},
    "transfers": {"max_msgs_per_subject": 1, "max_age": _HOUR_NS // 4},
    "turns": {"retention": "workqueue"},
    "compaction": {"retention": "workqueue"},
    "fanout": {"retention": "workqueue"},
    "reminders": {"max_msgs_per_subject": 1},
    "line": {"max_msgs_per_subject": 1},
    "due": {"retention": "workqueue"},
}


class Tables:
    def __init__(self, streams: Streams, names: Names) -> None:
        self.bus, self.names, self.streams = streams.bus, names, streams
        self.blobs, self.catalog, self.index = Blobs(streams, names), Catalog(streams, names), Index(streams, names)
        self.spend = Spend(streams, names)
        self.contents, self.file_bytes = Contents(streams, names), FileBytes(streams, names)
        self.feed, self.transfers = Feed(streams, names), Transfers(streams, names)
        self.reminders, self.pending_deletes = Reminders(streams, names), PendingDeletes(streams, names)

    async def create_missing_streams(self) -> None:
        ensure, names = self.streams.ensure, self.names
        await asyncio.gather(
            self.feed.open(),
            *(ensure(names.stream(name), names.subject(name, ">"), **how) for name, how in _STREAM_SETTINGS.items()),
        )
