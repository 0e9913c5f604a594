"""A Chat Completions server whose every token is the time at which it was sent.

python -m tests.benchmarks.slow_model TOKENS SECONDS_APART
"""

import asyncio
import json
import re
import sys
import time

import uvloop


def chunk(delta, finish=None):
    frame = f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta, 'finish_reason': finish}]})}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(frame), frame)


async def answer(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n")
    writer.write(b"connection: close\r\n\r\n")
    token, began = chunk({"content": "0000000000.00000 "}), time.monotonic()
    for number in range(1, int(sys.argv[1]) + 1):
        # By the clock, so that a server which falls behind does not lower the rate.
        await asyncio.sleep(began + number * float(sys.argv[2]) - time.monotonic())
        writer.write(token.replace(b"0000000000.00000", b"%.5f" % time.time()))
    writer.write(chunk({}, "stop") + b"0\r\n\r\n")
    writer.close()


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
