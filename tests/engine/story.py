"""A session with no I/O: the test plays the callers, the model, the tools and the clock."""

import itertools

import msgspec
from msgspec.structs import replace

from turnstream.agents import Agent, Config
from turnstream.agents.definition.policy import policy_of
from turnstream.engine import loop
from turnstream.engine.commands import decisions, lifecycle
from turnstream.engine.fold import apply, fold
from turnstream.engine.policy import chosen_model
from turnstream.engine.prompt import suspects
from turnstream.engine.prompt.request import RequestBuilder, Target
from turnstream.engine.run import answers, calls, shell, summaries, work
from turnstream.engine.run.answers import Answer, Failure
from turnstream.engine.run.trials import examine
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.engine.waiting import approvals, waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ImageContent, TextContent, ToolCall, ToolResult, Usage
from turnstream.protocol.replies import AgentInfo
from turnstream.protocol.tools import Defer

HOST = "host"
_AGENT = Agent(name=HOST)
AGENT_DEFAULTS, _ = policy_of(Config.of([_AGENT]), _AGENT, "demo")
IMAGE = ImageContent(data="aGVsbG8=", mime_type="image/png")


def call(id, name="tool", **arguments):
    return ToolCall(id=id, name=name, arguments=arguments)


def blocks(parts):
    return [TextContent(text=part) if isinstance(part, str) else part for part in parts]


def check(name, _args):
    return "There is no such tool." if name == "unknown" else None


def shown(message):
    """One line for each block of a message, as the model reads it."""
    for block in message.content:
        match block.type:
            case "toolCall":
                yield f"call {block.id}"
            case "thinking":
                yield f"thinking: {block.thinking}"
            case _:
                speaker = f"result {message.tool_call_id}" if message.role == "toolResult" else message.role
                yield f"{speaker}: {block.text if block.type == 'text' else '<image>'}"


class Story:
    """`action` is what the turn's worker has been asked to do. Keywords are those of `Policy`.

    `begin` makes the first commit, if the session is not to be a new one.
    """

    def __init__(self, begin=None, **policy):
        defaults = {
            "api": "anthropic-messages",
            "model": "main",
            "context_window": 128_000,
            "images": True,
            "jitter": 0,
        }
        self.policy = replace(AGENT_DEFAULTS, **defaults | policy)
        self.host = AgentInfo(
            name=HOST,
            model="main",
            models=["main"],
            thinking_level="off",
            tools=[],
            hooks=sorted(self.policy.hooks),
            shell=True,
            online=True,
        )
        self.state, self.records, self.now_ms = State(), [], 1_000
        self.action = self.job = self.guest_token = self.agent = None
        self._numbers, self._read = itertools.count(), 0
        self.commit(begin or (lambda step: lifecycle.create(step, "s", cmd.Create(agent=HOST), self.host)))
        self.news()

    def commit(self, decide):
        step = Step(self.state, self.now_ms, f"{self.state.session_id}{next(self._numbers)}-")
        result = loop.decide_and_apply_due(step, decide)
        self.state = step.state
        self.records += step.records
        return result

    # Callers

    def send(self, command):
        past = self.state_at(command.seq) if isinstance(command, cmd.Rewind) else None
        return self.commit(lambda step: decisions.decide(step, command, decisions.Facts(self.host, past)))

    def user_says(self, message, **fields):
        """Prompt, and let a worker take the run up."""
        reply = self.send(cmd.Prompt(message=message, **fields))
        self.work()
        return reply["inputId"]

    def user_steers(self, message):
        return self.send(cmd.Steer(message=message))["inputId"]

    def user_follows_up(self, message):
        return self.send(cmd.FollowUp(message=message))["inputId"]

    def user_aborts(self, **fields):
        """Abort, and let the worker notice."""
        self.send(cmd.Abort(**fields))
        if isinstance(self.action, loop.CallModel):
            self.model_says("Half an ans")
        elif self.action:
            self.advance()

    def exchange(self, question, *answer, **fields):
        """A whole run. Returns the boundary after it."""
        self.user_says(question)
        self.model_says(*answer or ["Yes."], **fields)
        return self.state.seq

    # The turn's worker

    def policy_for(self, state):
        return replace(self.policy, model=chosen_model(state, self.policy.model), guest_token=self.guest_token)

    def claim(self, lane):
        """The agent whose worker got the lane, if its work was ready."""
        due = next((item for item in work.unclaimed(self.state) if item.lane == lane), None)
        if due:
            self.commit(lambda step: work.claim(step, lane, due.agent, f"holder-{step.nonce}"))
        return due.agent if due and lane in self.state.claims else None

    def work(self):
        if agent := self.claim("turn"):
            self.agent, self.guest_token = agent, None
            self.advance()

    def advance(self, take_in=lambda step: None):
        def decide(step):
            take_in(step)
            return loop.advance(step, self.agent, self.policy_for)

        self.action = self.commit(decide)

    def worker_dies(self, lane="turn"):
        self.commit(lambda step: loop.give_up_on(step, lane, self.state.claims[lane]))
        if lane == "turn":
            self.action = None

    def time_passes(self, ms):
        self.now_ms += ms
        self.commit(lambda step: None)
        self.work()

    def guest_answers(self):
        self.guest_token = self.action.token
        self.advance()

    def model_gives(self, answer):
        assert isinstance(self.action, loop.CallModel), self.action
        policy = self.policy_for(self.state)
        self.advance(lambda step: answers.finish(step, policy, answer, check))

    def model_says(self, *parts, tokens=0, **fields):
        self.model_gives(Answer(blocks(parts), Usage(input=tokens, total_tokens=tokens), **fields))

    def model_fails(self, kind, retry_after_ms=None):
        self.model_gives(Answer(blocks(["Half an ans"]), failure=Failure(kind, f"It is {kind}.", retry_after_ms)))

    def model_refuses(self, takes):
        """Refuse the request, and each trial for whose messages `takes` is false. Returns the number of trials."""
        target, taken, trials = self.target(), None, 0
        search = examine(self.state, Failure("rejected", "No."), target.api, target.model)
        try:
            while True:
                taken = takes(self.request(withheld=search.send(taken).left_out))
                trials += 1
        except StopIteration as end:
            self.model_gives(Answer(failure=end.value))
        return trials

    def tool_returns(self, call_id, *parts):
        self.advance(lambda step: calls.end(step, call_id, ToolResult(content=blocks(parts)), is_error=False))

    def tool_sends(self, command):
        return self.commit(lambda step: decisions.decide(step, command, decisions.Facts(by_tool=True)))

    def tool_asks(self, call_id, timeout_s=None):
        self.advance(lambda step: approvals.ask(step, call_id, {}, approvals.Request(None, timeout_s)))
        return self.events(ev.ApprovalRequested)[-1].approval_id

    def wait_id(self, call_id):
        return waits.id_for(self.state.run.calls[call_id])

    def tool_defers(self, call_id, kind="result", timeout_s=None):
        wait_id = self.wait_id(call_id)
        self.advance(lambda step: waits.start(step, call_id, kind, {}, Defer(timeout_s=timeout_s), self.policy))
        return wait_id

    # The other lanes

    def summary_begins(self):
        if self.claim("summary"):
            self.job = self.commit(lambda step: summaries.begin(step, self.policy))
        return self.job if "summary" in self.state.claims else None

    def summary_is(self, text, tokens=0):
        job, usage = self.summary_begins(), Usage(total_tokens=tokens)
        past = self.state_at(job.to_seq) if job.to_seq else None
        self.commit(lambda step: summaries.succeed(step, self.policy, job, text, usage, past))
        self.work()

    def summary_fails(self, kind=None):
        job = self.summary_begins()
        self.commit(lambda step: summaries.fail(step, self.policy, job, "No summary.", Usage(), kind))
        self.work()

    def shell_prints(self, output):
        self.claim("shell")
        self.commit(lambda step: shell.finish(step, output, 0, cancelled=False))

    # What there is to see

    def state_at(self, seq):
        state = State()
        for record in self.records if seq else ():
            apply(state, record)
            if state.seq == seq:
                break
        return state

    def crash_and_replay(self):
        self.state = fold(self.records)
        for lane in self.state.claims:
            self.worker_dies(lane)
        self.work()

    def events(self, kind=ev.LoggedEvent):
        return [record for record in self.records if isinstance(record, kind)]

    def news(self):
        """The types of the events since the last call, with each message as its role."""
        fresh, self._read = self.events()[self._read :], self.state.seq
        return " ".join(
            event.message.role if event.type == "message_end" else event.type
            for event in fresh
            if event.type != "message_start"
        )

    def outcomes(self):
        return {one: event.outcome for event in self.events(ev.InputFinished) for one in event.input_ids}

    @property
    def status(self):
        return work.status(self.state)

    def target(self, **changes):
        policy, agent = self.policy_for(self.state), self.state.run.agent if self.state.run else HOST
        target = replace(Target(policy.api, policy.model, agent, "", policy.images, policy.result_limit), **changes)
        return replace(target, withheld=target.withheld | suspects.withheld_from(self.state, target.api, target.model))

    def request(self, **changes):
        return RequestBuilder(self.target(**changes)).build(self.state.context)

    def model_sees(self, **changes):
        return [line for message in self.request(**changes) for line in shown(message)]


def through_json(value, kind):
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)
