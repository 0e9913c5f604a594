"""Ask for a refund, and approve it in another process, on another day.

python desk.py ask 7
python desk.py approve 7 YOUR_NAME
"""

import asyncio
import sys

import turnstream
from turnstream import events


async def ask(order: int) -> None:
    async with turnstream.connect() as client:
        session = await client.create_session(key=f"order-{order}")
        # Worded for the demo model. Leaving the stream leaves the run waiting, in the log alone.
        async for event in session.stream(f'Please call refund {{"order": {order}}}'):
            if isinstance(event, events.ApprovalRequested):
                print(f"{event.tool_name} {event.args} waits for approval.")
                return


async def approve(order: int, approver: str) -> None:
    async with turnstream.connect() as client:
        session = await client.create_session(key=f"order-{order}")
        state = await session.get_state()
        if not state.pending_approvals:
            print("Nothing waits for approval.")
            return
        for approval in state.pending_approvals:
            await session.approve(approval.approval_id, allow=True, actor=approver)
        async for event in session.watch(after=state.seq):
            if isinstance(event, events.InputFinished):
                print(event.text or event.error_message)
                return


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ask", order] if order.isdecimal():
            asyncio.run(ask(int(order)))
        case ["approve", order, approver] if order.isdecimal():
            asyncio.run(approve(int(order), approver))
        case _:
            sys.exit(__doc__)
