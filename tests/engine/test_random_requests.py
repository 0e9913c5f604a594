"""Random logs, each turned into a request in every dialect. A test's id is its seed."""

import json
import random

import pytest
from msgspec.structs import replace

from tests.engine.story import IMAGE, Story, call
from tests.support.validators import validate
from turnstream.engine import loop
from turnstream.engine.prompt.request import RequestBuilder
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ImageContent, ThinkingContent, ToolCall
from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import encode
from turnstream.providers import Model, ModelRequest
from turnstream.providers.dialects.form import first_form
from turnstream.providers.http.calls import DIALECTS

MODELS = {
    "main": Model(api="anthropic-messages", id="claude-sonnet-4-5", reasoning=True),
    "newest": Model(api="anthropic-messages", id="claude-opus-5-5", reasoning=True),
    "chat": Model(api="openai-chat", id="qwen", reasoning=True, images=False),
    "responses": Model(api="openai-responses", id="gpt-5.6", reasoning=True),
}
TOOL = ToolSpec(name="tool", description="Does it.", schema={"type": "object", "properties": {}})
SIGNED = ThinkingContent(thinking="", thinking_signature="signed")
TEXTS = ["Hello.", "", " \n", "\0", "naïve 🙂", "word " * 400]
IDS = ["a", "a", "b", "", "a|b", "x" * 100, "é", "a/1"]
NAMES = ["tool", "tool", "tool", "unknown", "", "a.b c", "n" * 100]


class RandomLog(Story):
    def __init__(self, seed):
        self.random = random.Random(seed)
        super().__init__(context_window=self.random.choice([2_000, 128_000]), keep_recent_tokens=30, base_delay_ms=0)
        self.tools, self.builders, self.made_under = [TOOL], {}, {}

    def policy_for(self, state):
        policy = super().policy_for(state)
        model = MODELS[policy.model]
        return replace(policy, api=model.api, images=model.images)

    def ask(self, name):
        """Check the request that this model would be sent now. Returns it, and its builder."""
        model, preamble = MODELS[name], f"{len(self.tools)} tools"
        target = self.target(api=model.api, model=name, images=model.images, preamble=preamble)
        builder, memo = self.builders.setdefault(target, (RequestBuilder(target), {}))
        messages, fresh = builder.build(self.state.context), RequestBuilder(target)
        assert messages == fresh.build(self.state.context)
        assert builder.binding_of([SIGNED]) == fresh.binding_of([SIGNED])

        fields = {"tools": self.tools, "thinking_level": self.random.choice(["off", "high"]), "max_tokens": 4_096}
        form = replace(first_form(model), rewrites_own_ids=True)  # It makes ids that its own vendor would refuse.
        body = DIALECTS[model.api].request_body(model, ModelRequest(messages=messages, memo=memo, **fields), form)
        assert body == DIALECTS[model.api].request_body(model, ModelRequest(messages=messages, **fields), form)
        validate(model.api, json.loads(body))

        for position, message in enumerate(messages):
            for block in message.content:
                if block.type == "thinking" and block.thinking_signature:
                    assert self.made_under[block.thinking_signature] == (name, preamble, messages[:position])
        return (name, preamble, messages), builder

    def block(self, asked):
        pick = self.random.choice
        match pick(["text", "text", "thinking", "signed", "call", "call", "bad call"]):
            case "text":
                return pick(TEXTS)
            case "thinking":
                return ThinkingContent(thinking=pick(TEXTS))
            case "signed":
                item = {"type": "reasoning", "id": f"rs_{len(self.made_under)}", "summary": []}
                signature = json.dumps(item | {"encrypted_content": "c2ln"})
                self.made_under[signature] = asked
                return ThinkingContent(thinking=pick(TEXTS), thinking_signature=signature, redacted=pick([False, True]))
            case "call":
                return call(pick(IDS), pick(NAMES), text=pick(TEXTS))
        return ToolCall(id=pick(IDS), name="tool", arguments={}, invalid_arguments='{"path": "a')

    def model_answers(self, luck):
        self.ask(self.random.choice(list(MODELS)))
        asked, builder = self.ask(self.policy_for(self.state).model)
        if luck < 0.15:
            poison = self.random.choice([b"Hello.", b"word", b'"image"', b'"thinking"', b'"toolCall"'])
            self.model_refuses(lambda trial: poison not in encode(trial))
            return
        if luck < 0.3:
            self.model_fails(self.random.choice(["transient", "overflow", "final"]))
            return
        content = [self.block(asked) for _ in range(self.random.randint(0, 4))]
        self.model_says(*content, stop_reason="length" if luck < 0.4 else "stop", binding=builder.binding_of(content))

    def caller_acts(self, luck):
        pick = self.random.choice
        if luck < 0.08:
            self.send(cmd.Compact())
        elif luck < 0.16:
            self.send(cmd.Rewind(seq=pick([1, *(e.seq for e in self.events(ev.AgentSettled))]), summarize=luck < 0.12))
        elif luck < 0.24:
            self.send(cmd.Bash(command="ls", exclude_from_context=luck < 0.2))
            self.shell_prints(pick(TEXTS))
        elif luck < 0.32:
            self.send(cmd.SetModel(model=pick(list(MODELS))))
        elif luck < 0.36:
            self.tools = pick([[], [TOOL]])
        else:
            images = [IMAGE] * pick([0, 0, 0, 1, 12])
            message, agent = pick(TEXTS if images else ["Hello."]), pick([None, None, None, "guest"])
            self.user_says(message, images=images, actor=pick([None, "Ann", " "]), agent=agent)

    def move(self):
        pick, luck = self.random.choice, self.random.random()
        if self.state.summary:
            if self.summary_begins():
                self.summary_is("Notes.") if luck < 0.8 else self.summary_fails("final")
        elif not self.state.run:
            self.caller_acts(luck)
        elif not self.action:
            self.work()
        elif luck < 0.15:
            pick([self.user_aborts, self.crash_and_replay, lambda: self.user_steers("And this.")])()
        elif isinstance(self.action, loop.CallModel):
            self.model_answers(self.random.random())
        else:
            content = [pick([*TEXTS, IMAGE, ImageContent(data="aGk=", mime_type="image/tiff")]) for _ in range(3)]
            self.tool_returns(pick(self.state.run.open_calls).id, *content[: pick(range(4))])


@pytest.mark.parametrize("seed", range(50))
def test_every_log_gives_a_request_that_each_vendor_accepts(seed):
    log = RandomLog(seed)
    for _ in range(70):
        log.move()

    assert log.builders
