"""One replica of one service, with the agents of `agent.py` and `planner.py`."""

import asyncio
import gc
import logging
import multiprocessing
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import nats.errors

from tests.chaos.agent import make_agent, watch_claim_checks
from tests.chaos.planner import make_agents
from tests.chaos.planted import PLANTED
from turnstream.agents import Config, Storage
from turnstream.bus.connection import open_connection
from turnstream.protocol.errors import TurnstreamError
from turnstream.runtime import running

ARCHIVE_AFTER_S = 3
MAX_LIVE_SESSIONS = 15
COULD_NOT_START = 75


class Settings(NamedTuple):
    service: str
    url: str
    replicas: int
    without: tuple[str, ...]
    journal: Path
    ready: Path
    """Is made once the service serves."""
    block: Path
    """Holds the seconds for which SIGUSR1 blocks the event loop."""


def main(settings):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s", force=True)
    gc.freeze()
    watch_claim_checks()
    for safeguard in settings.without:
        for name, stand_in in PLANTED[safeguard].items():
            patch(name, stand_in).start()
    try:
        asyncio.run(_serve(settings))
    except (TurnstreamError, nats.errors.Error, TimeoutError) as error:  # The command line makes one line of these.
        if settings.ready.exists():
            raise
        logging.warning("Could not start: %r", error)
        time.sleep(1)
        sys.exit(COULD_NOT_START)


async def _serve(settings):
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, lambda: time.sleep(float(settings.block.read_text())))
    storage = Storage(replicas=settings.replicas, archive_after_s=ARCHIVE_AFTER_S, max_live_sessions=MAX_LIVE_SESSIONS)
    config = Config.of([make_agent(settings.journal), *make_agents(settings.journal.parent)], storage=storage)
    nc = await open_connection(settings.url, name=settings.service)
    try:
        async with running(config, nc, only=[settings.service]):
            settings.ready.touch()
            while multiprocessing.parent_process().is_alive():
                if nc.is_closed:
                    raise AssertionError(f"The connection closed for good: {nc.last_error!r}")
                await asyncio.sleep(2)
                gc.collect()  # asyncio reports an exception that nobody retrieved only when it is collected.
    finally:
        await nc.close()
