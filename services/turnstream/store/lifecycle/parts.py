"""What the functions of this package work with. A `Store` has all of it."""

from typing import Protocol

from turnstream.bus.core import Bus
from turnstream.bus.streams import Streams
from turnstream.clock import Clock
from turnstream.store.lifecycle.live_limit import LiveStreamLimit
from turnstream.store.log.logs import Logs
from turnstream.store.names import Names
from turnstream.store.tables.blobs import Blobs
from turnstream.store.tables.catalog import Catalog
from turnstream.store.tables.contents import Contents
from turnstream.store.tables.feed import Feed
from turnstream.store.tables.file_bytes import FileBytes
from turnstream.store.tables.guards import Guards
from turnstream.store.tables.index import Index
from turnstream.store.tables.pending_deletes import PendingDeletes
from turnstream.store.tables.queues import Queues
from turnstream.store.tables.room import Room
from turnstream.store.tables.spend import Spend
from turnstream.store.tables.tenants import Tenants
from turnstream.store.tables.transfers import Transfers


class StoreParts(Protocol):
    clock: Clock
    bus: Bus
    names: Names
    streams: Streams
    blobs: Blobs
    catalog: Catalog
    contents: Contents
    feed: Feed
    file_bytes: FileBytes
    guards: Guards
    index: Index
    pending_deletes: PendingDeletes
    room: Room
    spend: Spend
    tenants: Tenants
    transfers: Transfers
    logs: Logs
    queues: Queues
    live_limit: LiveStreamLimit

    async def create_missing_streams(self) -> None: ...
