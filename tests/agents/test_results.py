import base64
import dataclasses
import datetime
import enum

import pydantic
import pytest

from turnstream.agents import as_reply
from turnstream.protocol.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_NESTING, MAX_RESULT_BYTES
from turnstream.protocol.messages import ImageContent, TextContent, ToolResult, Usage
from turnstream.protocol.tools import ToolReply
from turnstream.protocol.wire import encode


def png(size_bytes=16):
    data = b"\x89PNG\r\n\x1a\n".ljust(size_bytes, b"\0")
    return ImageContent(data=base64.b64encode(data).decode(), mime_type="image/png")


def nested(depth):
    return [nested(depth - 1)] if depth else 0


class Order(pydantic.BaseModel):
    due: datetime.date


@dataclasses.dataclass
class Point:
    x: float


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("as it is", "as it is"),
        (None, ""),
        (5, "5"),
        ([], "[]"),
        ({"é": [True, None]}, '{"é":[true,null]}'),
        (Order(due=datetime.date(2024, 1, 2)), '{"due":"2024-01-02"}'),
        (Point(float("nan")), '{"x":null}'),
        (Colour.RED, "red"),
        (Usage(input=1), '{"input":1,"output":0,"cacheRead":0,"cacheWrite":0,"totalTokens":0}'),
        ("a\ud800b", "a\ufffdb"),
        ({"\ud800": "\udc00"}, '{"\ufffd":"\ufffd"}'),
        (TextContent(text="block"), "block"),
    ],
)
def test_a_return_value_becomes_text(value, text):
    assert as_reply(value) == ToolReply(content=[TextContent(text=text)])


def test_images_details_and_failure_are_kept():
    assert as_reply(["see", png()]).content == [TextContent(text="see"), png()]
    assert as_reply(ToolResult(content=[png()], details=Point(1))) == ToolReply(content=[png()], details={"x": 1})
    assert as_reply(ToolReply(content="no", is_error=True)).is_error


circular = []
circular.append(circular)


@pytest.mark.parametrize(
    "value", [object(), b"\xff", circular, nested(MAX_NESTING + 1), [png(), 5], ToolReply(content=None)]
)
def test_an_unusable_return_value_is_an_error_that_says_the_tool_ran(value):
    reply = as_reply(value)
    assert reply.is_error
    assert reply.text.startswith("The tool ran, but")


@pytest.mark.parametrize("details", [object(), nested(MAX_NESTING + 1), ["x" * MAX_RESULT_BYTES]])
def test_unusable_details_are_dropped_visibly_and_the_content_stays(details):
    reply = as_reply(ToolReply(content="paid", details=details))
    assert (reply.details, reply.is_error) == (None, False)
    assert reply.text.startswith("paid\n[The result's details were left out")


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (ImageContent(data="not base64!", mime_type="image/png"), "not base64"),
        (ImageContent(data=b"bytes", mime_type="image/png"), "not base64"),
        (ImageContent(data="", mime_type="image/png"), "not image/png"),
        (ImageContent(data=png().data, mime_type="image/jpeg"), "not image/jpeg"),
        (ImageContent(data=png().data, mime_type="image/svg+xml"), "its type"),
        (png(MAX_IMAGE_BYTES + 1), "the limit is"),
    ],
)
def test_an_image_that_a_provider_would_refuse_becomes_a_note(image, reason):
    [note] = as_reply(image).content
    assert reason in note.text


def test_images_past_the_count_become_notes():
    assert [block.type for block in as_reply([png()] * (MAX_IMAGES + 1)).content] == ["image"] * MAX_IMAGES + ["text"]


@pytest.mark.parametrize("filler", ["x", "\x00", "😀"])
def test_oversized_text_is_cut_visibly_and_keeps_both_ends(filler):
    reply = as_reply("start" + filler * (MAX_RESULT_BYTES // (len(encode(filler)) - 2)) + "end")
    assert 0.9 * MAX_RESULT_BYTES < len(encode(reply)) <= MAX_RESULT_BYTES
    assert (reply.text[:5], reply.text[-3:], "characters left out" in reply.text) == ("start", "end", True)


def test_images_that_add_up_are_cut_visibly():
    reply = as_reply([png(5_000_000)] * 4)
    assert [block.type for block in reply.content] == ["image", "image", "text"]
    assert "2 more parts" in reply.text
