import pytest

from tests.providers.helpers import Watched, call
from turnstream.protocol.messages import TextContent
from turnstream.protocol.wire import encode
from turnstream.providers import Draft, ModelError
from turnstream.providers.blocks import MAX_ANSWER_CHARS, MAX_BLOCKS


async def test_a_surrogate_pair_split_across_deltas_is_one_character_and_a_lone_half_is_replaced():
    draft = Watched()
    for delta in ("a\ud83d", "\ude00b\udc00", "\ud83d"):
        await draft.say(delta)
        assert encode(draft.content())
        assert draft.content()[0].text == "".join(update.delta or "" for update in draft.updates)
    draft._finish()
    assert draft.content() == [TextContent(text="a😀b��")]


async def test_a_long_delta_is_split():
    draft = Watched()
    await draft.say("x" * 40_000)
    assert [len(update.delta) for update in draft.updates[1:]] == [16_000, 16_000, 8_000]


@pytest.mark.parametrize("text", ['{"path": "a', "[1]", '{"a": NaN}', '{"a":' + "[" * 100 + "]" * 100 + "}"])
async def test_bad_arguments_are_quoted_and_never_guessed(text):
    draft = Draft()
    await draft.call("add", text, id="c")
    [written] = draft.content()
    assert (written.arguments, written.invalid_arguments) == ({}, text)


async def test_empty_arguments_mean_an_empty_object_and_long_bad_ones_are_clipped():
    draft = Draft()
    await draft.call("add", "", id="c")
    await draft.call("add", "x" * 100_000)
    empty, long = draft.content()
    assert empty == call("c")
    assert len(long.invalid_arguments) < 2_100


async def test_a_block_that_waits_for_an_unfinished_call_is_neither_published_nor_in_the_content():
    draft = Watched()
    first = draft._writer.begin("toolcall", id="c", name="add")
    draft._writer.write(first, '{"a"')
    await draft.say("later")
    assert draft._writer.open_arguments == '{"a"'
    assert [block.type for block in draft.content()] == ["toolCall"]
    assert draft.steps() == [("toolcall_start", 0), ("toolcall_delta", 0, '{"a"')]

    draft._writer.write(first, ": 1}")
    draft._finish()
    assert draft.content() == [call("c", a=1), TextContent(text="later")]
    assert (draft._writer.open_arguments, draft.stop_reason) == (None, "toolUse")


async def test_an_endless_answer_is_stopped():
    with pytest.raises(ModelError, match="characters"):
        await Draft().say("x" * (MAX_ANSWER_CHARS + 1))
    draft = Draft()
    with pytest.raises(ModelError, match="blocks"):
        for _ in range(MAX_BLOCKS + 1):
            await draft.call("add", {})
