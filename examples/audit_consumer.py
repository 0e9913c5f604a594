"""Keep a copy of every session's events in SQLite, each once, with the hash of its commit.

    python audit_consumer.py audit.db

A session's last hash anchors its log: `turnstream verify SESSION --hash HASH` fails if the log was edited or cut.
"""

import asyncio
import json
import sqlite3
import sys

import turnstream


async def audit(path: str) -> None:
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE IF NOT EXISTS events (key PRIMARY KEY, session, seq, type, hash, json)")
    async with turnstream.connect() as client, client.feed(durable="audit") as feed:
        async for event in feed:
            # `raw` is the event as it came, with any fields that are newer than this client.
            row = (event.idempotency_key, event.session_id, event.seq, event.type, feed.hash, json.dumps(event.raw))
            # Committed before the next event is asked for, which is what acknowledges this one.
            with database:
                database.execute("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)", row)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(audit(sys.argv[1]))
