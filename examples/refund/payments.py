"""The payments service: it serves the `refund` tool over NATS, and keeps a ledger in SQLite.

python payments.py ledger.db
"""

import asyncio
import sqlite3
import sys

import turnstream
from turnstream import ToolContext, tool


async def serve(path: str) -> None:
    ledger = sqlite3.connect(path)
    ledger.execute("CREATE TABLE IF NOT EXISTS refunds (idempotency_key PRIMARY KEY, order_id)")

    @tool
    async def refund(order: int, ctx: ToolContext) -> str:
        """Refund an order."""
        print(f"Asked to refund order {order}.", flush=True)
        # A call that a crash interrupted comes again under the same key, and must not pay twice.
        with ledger:
            ledger.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?)", (ctx.idempotency_key, order))
        return f"Order {order} is refunded."

    async with turnstream.connect() as client, client.serve_tools([refund]):
        print("Serving refunds.", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(serve(sys.argv[1]))
