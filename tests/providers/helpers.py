import asyncio
import json

import pytest

from tests.support.validators import validate
from turnstream.protocol.messages import (
    AssistantMessage,
    ImageContent,
    TextContent,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnstream.protocol.tools import ToolSpec
from turnstream.providers import Draft, Model, ModelError, ModelRequest
from turnstream.providers.dialects.form import first_form
from turnstream.providers.http.calls import DIALECTS

ANTHROPIC, CHAT, RESPONSES = "anthropic-messages", "openai-chat", "openai-responses"
ADD = ToolSpec(name="add", description="Add.", schema={"type": "object", "properties": {"a": {"type": "integer"}}})
PNG = ImageContent(data="aGVsbG8=", mime_type="image/png")
URL = "https://ferries.example/winter"
USE = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "ferry"}}
PAGE = {"type": "web_search_result", "url": URL, "title": "Winter", "encrypted_content": "opaque"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [PAGE]}
CITED = {
    "type": "web_search_result_location",
    "url": URL,
    "title": "Winter",
    "cited_text": "21",
    "encrypted_index": "i",
}


def blocks(content):
    return [TextContent(text=block) if isinstance(block, str) else block for block in content]


def user(*content):
    return UserMessage(content=blocks(content), input_id="i", timestamp=0)


def answer(*content):
    return AssistantMessage(
        content=blocks(content), api="x", model="m", agent="a", usage=Usage(), stop_reason="stop", timestamp=0
    )


def call(call_id, name="add", **arguments):
    return ToolCall(id=call_id, name=name, arguments=arguments)


def result(call_id, *content, is_error=False):
    return ToolResultMessage(
        tool_call_id=call_id, tool_name="add", content=blocks(content), is_error=is_error, timestamp=0
    )


def request(*messages, **fields):
    return ModelRequest(messages=messages or [user("Hi")], **{"tools": [ADD], "max_tokens": 16_384} | fields)


def body(api, asked, **settings):
    """The request's body, which the vendor would accept."""
    model = Model(**{"api": api, "id": "m", "reasoning": True} | settings)
    parsed = json.loads(DIALECTS[api].request_body(model, asked, first_form(model)))
    validate(api, parsed)
    return parsed


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def claude_searches(stop="end_turn"):
    blocks = [
        (USE | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(USE["input"])}),
        (FOUND,),
        (
            {"type": "text", "text": ""},
            {"type": "citations_delta", "citation": CITED},
            {"type": "text_delta", "text": "At 21."},
        ),
    ]
    usage = {"input_tokens": 5, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    frames = [{"type": "message_start", "message": message}]
    for index, (start, *deltas) in enumerate(blocks):
        frames.append({"type": "content_block_start", "index": index, "content_block": start})
        frames += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        frames.append({"type": "content_block_stop", "index": index})
    frames += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
    return {"raw": frames}


class Watched(Draft):
    """A draft that keeps what it published."""

    def __init__(self):
        super().__init__(self.keep)
        self.batches = []
        self.published = asyncio.Event()

    async def keep(self, updates):
        self.batches.append(updates)
        self.published.set()

    @property
    def updates(self):
        return [update for batch in self.batches for update in batch]

    def steps(self):
        return [
            (update.type, update.content_index, update.delta)[: 3 if update.delta else 2] for update in self.updates
        ]


class Caller:
    def __init__(self, server, providers):
        self.server, self.providers = server, providers

    async def ask(self, api, *replies, asked=None, draft=None, **settings):
        self.server.script(*replies)
        draft = draft or Watched()
        await self.providers.complete(self.server.config(api, **settings), asked or request(), draft)
        return draft

    async def fail(self, api, *replies, **options):
        with pytest.raises(ModelError) as caught:
            await self.ask(api, *replies, **options)
        assert not self.server.rejected
        return caught.value
