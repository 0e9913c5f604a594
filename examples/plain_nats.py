"""A client with nothing but a NATS library. The same few lines work in any language.

    python plain_nats.py "What is 2 + 3?"

It prints the live subjects as they come, which is at most once. The log has every event: see `get_events`.
"""

import asyncio
import json
import os
import sys
import uuid

import nats


async def ask(text):
    async with await nats.connect(os.environ.get("TURNSTREAM_NATS", "nats://127.0.0.1:4222")) as nc:

        async def command(subject, **body):
            # After a timeout, sending the same requestId again is safe.
            payload = json.dumps({"requestId": uuid.uuid4().hex, **body}).encode()
            reply = json.loads((await nc.request(f"turnstream.api.{subject}", payload, timeout=60)).data)
            if "error" in reply:
                sys.exit(f"{reply['error']['code']}: {reply['error']['message']}")
            return reply

        session = (await command("create"))["sessionId"]
        live = await nc.subscribe(f"turnstream.live.{session}.*")
        await command(f"{session}.prompt", message=text)

        while (event := json.loads((await live.next_msg(timeout=60)).data))["type"] != "agent_settled":
            match event:
                case {"type": "message_update", "assistantMessageEvent": {"type": "text_delta", "delta": delta}}:
                    print(delta, end="", flush=True)
                case {"type": "tool_execution_start", "toolName": name, "args": args}:
                    print(f"{name}({json.dumps(args)})")
        print(f"\n{event['outcome']}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(ask(sys.argv[1]))
