"""Looks for sessions that cannot be read."""

import asyncio
from contextlib import aclosing

from turnstream.cli.commands.doctor.findings import Finding
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import SessionInfo

LOOK_FOR_S = 10
_NAMED = 10
_LIST_ALL = "Run `turnstream sessions --limit 0`, which names every session that is unreadable."


async def check(client: Client) -> list[Finding]:
    count, unreadable = 0, list[SessionInfo]()
    try:
        async with asyncio.timeout(LOOK_FOR_S), aclosing(client.sessions()) as sessions:
            async for info in sessions:
                count += 1
                if info.unreadable:
                    unreadable.append(info)
    except TimeoutError:
        total = Finding("sessions", "unknown", f"There was time for only the newest {count:,}.", _LIST_ALL)
    except CommandError as error:
        total = Finding.of_error("sessions", error, "unknown")
    else:
        detail = f"{count - len(unreadable):,} of {count:,} can be read."
        total = Finding("sessions", "failed", detail, _LIST_ALL) if unreadable else Finding("sessions", "ok", detail)
    return [total, *(Finding.of_error(f"session {info.session_id}", info.unreadable) for info in unreadable[:_NAMED])]
