"""How many copies NATS keeps of a namespace's streams.

The number belongs to the namespace, since a command may run with no configuration. The feed's stream records it.
"""

import logging
from contextlib import suppress
from typing import get_args

from turnstream.bus.connection import domain_api
from turnstream.bus.streams import CannotReplicate, NoStream, TooManyStreams
from turnstream.protocol.errors import CommandError
from turnstream.store.names import Shared
from turnstream.store.tables.tables import Tables

logger = logging.getLogger(__name__)

ON_A_CLUSTER = 3


async def settle_replicas(tables: Tables, configured: int | None) -> None:
    """Make new streams with the namespace's number from now on. A `configured` one can raise it, but not lower it."""
    streams = tables.streams
    try:
        streams.replicas = (await streams.config(tables.names.feed_stream))["num_replicas"]
    except NoStream:
        streams.replicas = configured or 1
        if configured is None and (tables.bus.clustered or streams.api_prefix != domain_api(None)):
            await _begin_replicated(tables)
    else:
        if configured and configured > streams.replicas:
            await _raise(tables, configured)


async def _begin_replicated(tables: Tables) -> None:
    """Only trying tells whether there is a cluster behind a leaf node, and whether it has three servers."""
    tables.streams.replicas = ON_A_CLUSTER
    try:
        with suppress(TooManyStreams):  # The store explains that when it makes the others.
            await tables.feed.open()
    except CannotReplicate as refusal:
        tables.streams.replicas = 1
        logger.warning("The new namespace %s has one replica. %s", tables.names.namespace, refusal)


async def _raise(tables: Tables, replicas: int) -> None:
    """The feed goes last, so that the next process finishes the job if this one dies. Sessions keep their streams."""
    streams, names = tables.streams, tables.names
    try:
        await streams.check_replicas(f"{names.feed_stream}_REPLICAS_{replicas}", replicas)
        for name in (*map(names.stream, get_args(Shared)), names.feed_stream):
            with suppress(NoStream):
                await streams.add_replicas(name, replicas)
    except CommandError as refusal:
        logger.warning("storage.replicas is %d, but the namespace keeps %d. %s", replicas, streams.replicas, refusal)
    else:
        streams.replicas = replicas
