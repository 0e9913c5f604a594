import asyncio

import msgspec
import pytest

from turnstream.agents import AskApproval, Block, HookContext, HookRunner, Hooks
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.messages import ImageContent, TextContent, ToolCall, UserMessage
from turnstream.protocol.tools import ToolReply

CTX = HookContext("session", "run", "agent", {"user": 7})
CALL = ToolCall(id="c1", name="refund", arguments={"cents": 900})
IMAGE = ImageContent(data="iVBORw0KGgo=", mime_type="image/png")
PROMPT = UserMessage(timestamp=1, input_id="i1", actor="ada", content=[TextContent(text="hello"), IMAGE])
REPLY = ToolReply(content="card 4242")


def runner(name, *functions, **options):
    return HookRunner([Hooks(**{name: function}, **options) for function in functions])


async def test_hooks_that_return_nothing_change_nothing():
    hooks = HookRunner([Hooks(user_prompt_submit=lambda *_: None, pre_tool_use=lambda *_: None)])
    assert hooks.names == {"user_prompt_submit", "pre_tool_use"}
    assert await hooks.user_prompt_submit(CTX, PROMPT) is PROMPT
    assert await hooks.pre_tool_use(CTX, CALL) == ({"cents": 900}, None)
    assert await hooks.post_tool_use(CTX, CALL, REPLY) is REPLY


async def test_prompt_hooks_see_each_others_text_and_keep_the_images():
    async def sign(ctx, message):
        return f"{message.text} from {ctx.metadata['user']}"

    hooks = runner("user_prompt_submit", lambda ctx, message: message.text.upper(), sign)
    expected = msgspec.structs.replace(PROMPT, content=[TextContent(text="HELLO from 7"), IMAGE])
    assert await hooks.user_prompt_submit(CTX, PROMPT) == expected


async def test_a_prompt_hook_can_neither_change_the_inputs_identity_nor_empty_it():
    other = UserMessage(timestamp=9, input_id="other", content=[TextContent(text="new")])
    changed = await runner("user_prompt_submit", lambda *_: other).user_prompt_submit(CTX, PROMPT)
    assert (changed.text, changed.input_id, changed.timestamp) == ("new", "i1", 1)
    assert isinstance(await runner("user_prompt_submit", lambda *_: " ").user_prompt_submit(CTX, other), Block)


async def test_a_hook_can_edit_the_arguments_and_ask_without_touching_the_workers_copy():
    def cap(ctx, call):
        call.arguments["cents"] = 500
        ctx.metadata.clear()
        return AskApproval("large", timeout_s=60)

    hooks = runner("pre_tool_use", cap, lambda ctx, call: call.arguments | {"user": ctx.metadata["user"]})
    assert await hooks.pre_tool_use(CTX, CALL) == ({"cents": 500, "user": 7}, AskApproval("large", 60))
    assert CALL.arguments == {"cents": 900}


async def test_a_later_block_beats_an_earlier_wish_for_approval():
    hooks = runner("pre_tool_use", lambda *_: AskApproval(), lambda *_: Block("never"))
    assert (await hooks.pre_tool_use(CTX, CALL))[1] == Block("never")


async def test_a_result_can_be_reworded_or_withheld_and_a_failure_stays_one():
    redact = runner("post_tool_use", lambda ctx, call, reply: reply.text.replace("4242", "****"))
    reworded = await redact.post_tool_use(CTX, CALL, REPLY)
    assert (reworded.text, reworded.is_error) == ("card ****", False)
    assert (await redact.post_tool_use(CTX, CALL, ToolReply(content="4242", is_error=True))).is_error
    withheld = await runner("post_tool_use", lambda *_: Block("private")).post_tool_use(CTX, CALL, REPLY)
    assert (withheld.text, withheld.is_error) == ("The tool ran, but its result was withheld: private", True)


def raises(*_):
    raise ValueError("card 4242")


async def hangs(*_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(("hook", "timeout_s"), [(raises, 30), (hangs, 0.01), (lambda *_: object(), 30)])
async def test_a_deciding_hook_that_fails_blocks_and_reveals_nothing(hook, timeout_s):
    hooks = HookRunner([Hooks(user_prompt_submit=hook, pre_tool_use=hook, post_tool_use=hook, timeout_s=timeout_s)])
    verdicts = [await hooks.user_prompt_submit(CTX, PROMPT), (await hooks.pre_tool_use(CTX, CALL))[1]]
    reply = await hooks.post_tool_use(CTX, CALL, REPLY)
    assert [type(verdict) for verdict in verdicts] == [Block, Block]
    assert reply.is_error
    assert "4242" not in repr([verdicts, reply])


async def test_an_advisory_hooks_failure_is_logged_and_the_next_still_runs(caplog):
    seen = []
    await runner("run_end", raises, lambda ctx, outcome: seen.append(outcome)).notify("run_end", CTX, "aborted")
    await runner("session_end", lambda ctx: seen.append(ctx)).notify("session_end", CTX)
    assert seen == ["aborted", CTX]
    [record] = caplog.records
    assert (record.getMessage(), record.session_id) == ("The run_end hook failed: card 4242", "session")


def test_a_hook_with_the_wrong_parameters_is_refused_with_the_right_ones():
    with pytest.raises(ConfigError, match=r"pre_tool_use: Give a function that takes \(ctx, call\)"):
        Hooks(pre_tool_use=lambda call: None)
