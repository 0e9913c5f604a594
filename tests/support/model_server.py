"""A model server on loopback that answers from a script, in all three dialects.

In a test: `async with ModelServer() as model`. As a process, which prints its URL:

    python -m tests.support.model_server [--port N] [--tokens 50] [--delay 0] [--no-record]

    POST /script          append a JSON list of replies, used in order
    POST /release/NAME    let go of the replies that hold on NAME
    POST /reset
    GET  /requests        the request bodies so far
    GET  /stats           {"requests": n, "rejected": n, "unused": n}

A reply is an object with any of:

    text, thinking   strings, streamed a word at a time
    tool_calls       [{"id", "name", "args"}]; a string for `args` is sent as it is
    usage            {"input": n, "output": n}; by default, request bytes / 4 and the number of words
    stop             "length", for an answer cut off by the output limit
    delay            seconds after each content chunk
    hold             NAME: pause after the first content chunk until NAME is released
    cut              n: drop the connection after n content chunks
    error            {"status": n, "body": JSON or text, "headers": {...}}
    raw              the chunks of the body, each a content chunk: text or bytes as they are, an object as a frame

With no reply left, it streams `tokens` words, or, to a last user message `call NAME {json}`, that call. Unless it
records nothing, it answers 400 to a request that the vendor would refuse, and lists the reason in `rejected`.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import itertools
import json
import re

import msgspec

from tests.support.validators import validate

APIS = ("anthropic-messages", "openai-chat", "openai-responses")
CALL = re.compile(r"call ([\w-]+) (\{.*\})\s*$", re.DOTALL)


def words(text):
    return re.findall(r"\s*\S+\s*", text) or ([text] if text else [])


def argument_text(call):
    return call["args"] if isinstance(call["args"], str) else json.dumps(call["args"])


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def frame(fields):
    event = f"event: {fields['type']}\n" if "type" in fields else ""
    # A lone surrogate goes out as its JSON escape.
    return f"{event}data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode(errors="backslashreplace")


def chat_content(reply):
    def chunk(finish=None, **delta):
        return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield False, chunk(role="assistant", content="")
    yield from ((True, chunk(reasoning_content=word)) for word in words(reply.get("thinking", "")))
    yield from ((True, chunk(content=word)) for word in words(reply.get("text", "")))
    for index, call in enumerate(reply.get("tool_calls", [])):
        function = {"name": call["name"], "arguments": ""}
        yield True, chunk(tool_calls=[{"index": index, "id": call["id"], "type": "function", "function": function}])
        for part in halves(argument_text(call)):
            yield True, chunk(tool_calls=[{"index": index, "function": {"arguments": part}}])
    yield False, chunk(reply.get("stop") or ("tool_calls" if reply.get("tool_calls") else "stop"))


def chat_envelope(reply, usage):
    counts = {"prompt_tokens": usage["input"], "completion_tokens": usage["output"]}
    return [], [{"choices": [], "usage": counts | {"total_tokens": sum(counts.values())}}, "data: [DONE]\n\n"]


def anthropic_content(reply):
    blocks = []
    if reply.get("thinking"):
        deltas = [{"type": "thinking_delta", "thinking": word} for word in words(reply["thinking"])]
        blocks.append(
            ({"type": "thinking", "thinking": ""}, [*deltas, {"type": "signature_delta", "signature": "c2ln"}])
        )
    if reply.get("text"):
        deltas = [{"type": "text_delta", "text": word} for word in words(reply["text"])]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call in reply.get("tool_calls", []):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(argument_text(call))]
        blocks.append(({"type": "tool_use", "id": call["id"], "name": call["name"], "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield False, {"type": "content_block_start", "index": index, "content_block": block}
        yield from ((True, {"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
        yield False, {"type": "content_block_stop", "index": index}


def anthropic_envelope(reply, usage):
    message = {"role": "assistant", "content": [], "usage": {"input_tokens": usage["input"], "output_tokens": 1}}
    stop = "max_tokens" if reply.get("stop") else "tool_use" if reply.get("tool_calls") else "end_turn"
    last = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": usage["output"]}}
    return [{"type": "message_start", "message": message}, {"type": "ping"}], [last, {"type": "message_stop"}]


def responses_content(reply):
    outputs = []
    if thinking := reply.get("thinking"):
        whole = {"summary": [{"type": "summary_text", "text": thinking}], "encrypted_content": "c2ln"}
        start = {"type": "reasoning", "summary": [], "encrypted_content": "unfinished"}
        outputs.append((start, "reasoning_summary_text", words(thinking), whole))
    if text := reply.get("text"):
        whole = {"content": [{"type": "output_text", "text": text}]}
        outputs.append(({"type": "message", "role": "assistant", "content": []}, "output_text", words(text), whole))
    for call in reply.get("tool_calls", []):
        start = {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": ""}
        arguments = argument_text(call)
        outputs.append((start, "function_call_arguments", halves(arguments), {"arguments": arguments}))
    for index, (start, kind, deltas, whole) in enumerate(outputs):
        item, place = start | {"id": f"item_{index}"}, {"output_index": index}
        yield False, {"type": "response.output_item.added", "item": item} | place
        part = {"item_id": item["id"]} | ({"summary_index": 0} if "summary" in kind else {})
        for delta in deltas:
            yield True, {"type": f"response.{kind}.delta", "delta": delta} | part | place
        yield False, {"type": "response.output_item.done", "item": item | whole} | place


def responses_envelope(reply, usage):
    status = "incomplete" if reply.get("stop") else "completed"
    response = {
        "status": status,
        "output": [],
        "incomplete_details": {"reason": "max_output_tokens"} if reply.get("stop") else None,
        "usage": {"input_tokens": usage["input"], "output_tokens": usage["output"]},
    }
    first = {
        "type": "response.created",
        "response": {"id": "resp_1", "model": "scripted", "created_at": 1, "status": "in_progress"},
    }
    return [first], [{"type": f"response.{status}", "response": response}]


DIALECTS = {
    "anthropic-messages": (anthropic_content, anthropic_envelope),
    "openai-chat": (chat_content, chat_envelope),
    "openai-responses": (responses_content, responses_envelope),
}
ROUTES = {"/v1/messages": APIS[0], "/v1/chat/completions": APIS[1], "/v1/responses": APIS[2]}

# Gemini's and Bedrock's own APIs, for which a reply must be `raw` or an `error`, and `validate` must be replaced.
ROUTES |= {":streamGenerateContent": "gemini", "/converse-stream": "bedrock"}


def http_chunk(piece):
    data = frame(piece) if isinstance(piece, dict) else piece.encode() if isinstance(piece, str) else piece
    return b"%x\r\n%s\r\n" % (len(data), data)


def content_chunks(api, reply):
    return [(is_content, http_chunk(fields)) for is_content, fields in DIALECTS[api][0](reply)]


@functools.lru_cache(maxsize=8)
def unscripted_chunks(api, text):
    return content_chunks(api, {"text": text})


class History(msgspec.Struct):
    """A request with its messages left unparsed, so that a long history costs a benchmark little."""

    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] = []


def last_user_text(body):
    history = msgspec.json.decode(body, type=History)
    last = msgspec.json.decode((history.messages or history.input)[-1])
    content = last["content"] if last.get("role") == "user" else ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def send(writer, status, body, headers=None):
    payload = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    fields = {"content-type": "application/json", "content-length": len(payload)} | (headers or {})
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    writer.write(f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + payload)


class ModelServer:
    """`requests` has the bodies seen, `heads` their request lines and headers, `rejected` the reasons for refusals."""

    def __init__(self, *, tokens=50, delay=0, record=True, port=0):
        self.validate = validate  # A test may put the rules of another vendor here.
        self.delay, self.record, self.port, self.tokens = delay, record, port, tokens
        self.default_text = " ".join(f"word{number}" for number in range(tokens))
        self.connections = 0
        self.open_connections = set()
        self._call_numbers = itertools.count(1)
        self._changed = asyncio.Event()
        self.reset()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", self.port, backlog=4096)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self.open_connections:
            task.cancel()
        await asyncio.gather(*self.open_connections, return_exceptions=True)

    def reset(self):
        self.replies = collections.deque()
        self.requests, self.heads, self.rejected = [], [], []
        self.count = 0
        self._gates = collections.defaultdict(asyncio.Event)

    def script(self, *replies):
        self.replies.extend(replies)

    def release(self, name):
        self._gates[name].set()

    def table(self, api="anthropic-messages", **overrides):
        """The `[models.NAME]` table for this server."""
        base_url = self.url + ("" if api == "anthropic-messages" else "/v1")
        return {"api": api, "id": "scripted", "base_url": base_url, "reasoning": True} | overrides

    def config(self, api="anthropic-messages", **overrides):
        from turnstream.providers import Model  # Not at the top, so that the process starts quickly.

        return Model(**self.table(api, **overrides))

    async def until(self, condition):
        """Wait for a condition on the requests or the connections."""
        async with asyncio.timeout(15):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    def _accept(self, reader, writer):
        def closed(task):
            writer.close()
            self.open_connections.discard(task)
            self._changed.set()

        self.connections += 1
        task = asyncio.create_task(self._serve(reader, writer))
        self.open_connections.add(task)
        task.add_done_callback(closed)

    async def _serve(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?im)^content-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                path = head.split()[1].partition("?")[0]
                if api := next((api for route, api in ROUTES.items() if path.endswith(route)), None):
                    await self._answer(reader, writer, api, head, body)
                else:
                    send(writer, *self._control(path, body))
                await writer.drain()

    def _control(self, path, body):
        if path == "/requests":
            return 200, self.requests
        if path == "/script":
            self.script(*json.loads(body))
        elif path.startswith("/release/"):
            self.release(path.removeprefix("/release/"))
        elif path == "/reset":
            self.reset()
        elif path != "/stats":
            return 404, {"error": {"message": f"no route {path}"}}
        return 200, {"requests": self.count, "rejected": len(self.rejected), "unused": len(self.replies)}

    async def _answer(self, reader, writer, api, head, body):
        self.count += 1
        self._changed.set()
        if self.record:
            self.requests.append(json.loads(body))
            self.heads.append(head)
            try:
                self.validate(api, self.requests[-1])
            except AssertionError as fault:
                self.rejected.append(str(fault))
                return send(writer, 400, {"error": {"type": "invalid_request_error", "message": str(fault)}})
        reply = self.replies.popleft() if self.replies else self._unscripted(body)
        if error := reply.get("error"):
            return send(writer, error["status"], error.get("body", {}), error.get("headers"))
        return await self._stream(reader, writer, reply, self._chunks(api, reply, len(body)))

    def _unscripted(self, body):
        if match := CALL.match(last_user_text(body)):
            return {"tool_calls": [{"id": f"call_{next(self._call_numbers)}", "name": match[1], "args": match[2]}]}
        return {"text": self.default_text, "unscripted": True}

    def _chunks(self, api, reply, request_bytes):
        if "raw" in reply:
            return [(True, http_chunk(piece)) for piece in reply["raw"]]
        if "unscripted" in reply:
            content, output = unscripted_chunks(api, reply["text"]), self.tokens
        else:
            content, output = content_chunks(api, reply), len(words(reply.get("text", "")))
        usage = reply.get("usage") or {"input": request_bytes // 4, "output": output or 1}
        before, after = ([(False, http_chunk(piece)) for piece in end] for end in DIALECTS[api][1](reply, usage))
        return before + content + after

    async def _stream(self, reader, writer, reply, chunks):
        pending = [b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"]
        delay, sent = reply.get("delay", self.delay), 0
        for is_content, chunk in chunks:
            pending.append(chunk)
            sent += is_content
            holds, cuts = sent == 1 and "hold" in reply, sent == reply.get("cut")
            if is_content and (delay or holds or cuts):
                writer.write(b"".join(pending))
                pending.clear()
                await writer.drain()
                await (self._hold(reader, reply["hold"]) if holds else asyncio.sleep(delay))
                if cuts:
                    raise ConnectionResetError
        writer.write(b"".join([*pending, b"0\r\n\r\n"]))

    async def _hold(self, reader, name):
        waits = released, _ = asyncio.create_task(self._gates[name].wait()), asyncio.create_task(reader.read(1))
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
        if released not in done:
            raise ConnectionResetError  # The client hung up.


async def main():
    parser = argparse.ArgumentParser(description="A model server that answers from a script.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=50, help="words in an unscripted reply")
    parser.add_argument("--delay", type=float, default=0, help="seconds between chunks")
    parser.add_argument("--no-record", dest="record", action="store_false", help="neither keep nor check requests")
    async with ModelServer(**vars(parser.parse_args())) as server:
        print(server.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
