"""Random commands, results, takeovers and replays. A test's id is its seed."""

import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from tests.engine.story import HOST, Story, call, through_json
from turnstream.engine import loop
from turnstream.engine.fold import apply, history
from turnstream.engine.notes import Record, RefusedDropped
from turnstream.engine.run import calls, inputs, nested, work
from turnstream.engine.state import State
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError

STEPS = 120
FAILURES = [None, "transient", "final"]
HOOKS = ("session_start", "user_prompt_submit", "run_end", "session_end")
NESTED = {
    "agent_start": ("idle", "loop"),
    "turn_start": ("loop", "turn"),
    "message_start": ("turn", "message"),
    "message_end": ("message", "turn"),
    "turn_end": ("turn", "loop"),
    "agent_end": ("loop", "idle"),
    "agent_settled": ("idle", "idle"),
    "auto_retry_start": ("idle", "idle"),
    "message_added": ("idle", "idle"),
    "session_rewound": ("idle", "idle"),
    "session_closed": ("idle", "idle"),
    "tool_execution_start": ("turn", "turn"),
    "tool_execution_end": ("turn", "turn"),
}
PAIRS = {
    "compaction_start": "compaction_end",
    "tool_execution_start": "tool_execution_end",
    "approval_requested": "approval_resolved",
    "bash_started": "bash_finished",
    "bash_finished": "message_added",
}


class RandomSession(Story):
    """Checks every commit against a replay of what would have been stored."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.replayed = State()
        super().__init__(
            context_window=chance.choice([200, 1_000, 128_000]),
            keep_recent_tokens=chance.choice([0, 20, 20_000]),
            steering_mode=chance.choice(["all", "one-at-a-time"]),
            follow_up_mode=chance.choice(["all", "one-at-a-time"]),
            hooks=frozenset(hook for hook in HOOKS if chance.random() < 0.3),
            max_turns=chance.choice([2, 100]),
            max_retries=chance.choice([0, 2]),
            run_tokens=chance.choice([None, None, 100]),
            session_tokens=chance.choice([None, None, None, 400]),
            compacts=chance.random() < 0.9,
        )

    def commit(self, decide):
        old, frozen, count = self.state, msgspec.json.encode(self.state), len(self.records)
        try:
            result = super().commit(decide)
        finally:
            assert msgspec.json.encode(old) == frozen, "an old state was changed"
        for record in through_json(self.records[count:], list[Record]):
            apply(self.replayed, record)
        assert self.replayed == self.state
        if self.random.random() < 0.1:
            self.replayed = through_json(self.replayed, State)
        return result

    def policy_for(self, state):
        self.moves += 1
        assert self.moves < 500, "advance does not end"
        return super().policy_for(state)

    def advance(self, *take_in):
        self.moves = 0
        super().advance(*take_in)
        if isinstance(self.action, loop.CallModel):
            check_pairing(self.request())

    def text(self):
        return "word " * self.random.choice([1, 1, 5, 60])

    def command(self):
        pick, state = self.random.choice, self.state
        approvals = [event.approval_id for event in self.events(ev.ApprovalRequested)[-2:]]
        direction = pick([{}, {}, {}, {"agent": "other"}, {"guest": cmd.GuestRef(name="visitor", token=pick("ab"))}])
        once = {"request_id": pick([None, None, "x", "y"])}
        choices = [
            (6, cmd.Prompt(message=self.text(), **direction)),
            (4, cmd.Prompt(message="again", streaming_behavior=pick(["steer", "followUp"]), **once)),
            (2, cmd.Steer(message=self.text())),
            (2, cmd.FollowUp(message=self.text())),
            (1, cmd.ClearQueue()),
            (2, cmd.Abort(queue=pick(["keep", "clear", "continue"]), run_id=pick([None, state.run and state.run.id]))),
            (1, cmd.AbortRetry()),
            (1, cmd.AbortBash()),
            (1, cmd.ResumePending(**direction)),
            (2, cmd.Compact()),
            (3, cmd.Rewind(seq=pick([1, *(e.seq for e in self.events(ev.AgentSettled))]), summarize=pick([0, 1]))),
            (1, cmd.Bash(command="ls", exclude_from_context=pick([True, False]))),
            (1, cmd.SetModel(model=pick(["", "second"]))),
            (2, cmd.Approve(approval_id=pick(approvals or ["none"]), allow=pick([True, False]))),
            (0.1, cmd.Close()),
        ]
        weights, options = zip(*choices, strict=True)
        with suppress(CommandError):
            self.send(self.random.choices(options, weights)[0])

    def turn_goes_on(self, *, kindly=False):
        match self.action, 1 if kindly else self.random.random():
            case None, _:
                self.work()
            case loop.CallModel(), luck if luck < 0.3:
                self.model_fails(self.random.choice(["transient", "transient", "overflow", "rejected", "final"]))
            case loop.CallModel(), luck if luck < 0.65:
                ids = self.random.choices(["a", "b", "", "a/1"], k=self.random.randint(1, 3))
                made = [call(id, self.random.choice(["tool", "tool", "tool", "unknown"])) for id in ids]
                self.model_says(*made, stop_reason=self.random.choice(["toolUse"] * 5 + ["length"]), tokens=40)
            case loop.CallModel(), _:
                self.model_says(self.text(), tokens=self.random.choice([0, 50, 190]))
            case loop.RunTools(), luck:
                self.tool_goes_on(luck)
            case loop.Screen(message=message), luck:
                self.advance(lambda step: inputs.screened(step, message, "No." if luck < 0.2 else message))
            case loop.FetchGuest(), luck:
                self.advance(loop.suspend) if luck < 0.3 else self.guest_answers()
            case loop.Notify(), _:
                self.advance()

    def tool_goes_on(self, luck):
        runnable = calls.runnable(self.state.run)
        if not runnable or self.state.run.abort:
            self.advance()
            return
        chosen = self.random.choice(runnable)
        if luck < 0.2 and not (chosen.approved or chosen.begun):
            self.tool_asks(chosen.id, self.random.choice([None, 1]))
        elif luck < 0.35:
            self.commit(lambda step: nested.start(step, chosen.id, "inner", {}))
        elif luck < 0.5:
            self.commit(lambda step: calls.begin_once(step, chosen.id))
        else:
            self.tool_returns(chosen.id, self.text())

    def summary_goes_on(self):
        if self.summary_begins() and (luck := self.random.random()) < 0.8:
            self.summary_is("Notes.", 10) if luck < 0.5 else self.summary_fails(self.random.choice(FAILURES))

    def shell_goes_on(self):
        if self.state.shell:
            self.shell_prints(self.text()) if "shell" in self.state.claims else self.claim("shell")

    def someone_dies(self):
        if self.random.random() < 0.1:
            for _ in range(work.MAX_LOSSES):
                self.crash_and_replay()
        elif self.state.claims:
            self.worker_dies(self.random.choice(sorted(self.state.claims)))

    def play(self):
        moves = [self.command, self.turn_goes_on, self.summary_goes_on, self.shell_goes_on, self.someone_dies]
        moves.append(lambda: self.time_passes(1_500))
        for _ in range(STEPS):
            self.random.choices(moves, [6, 12, 4, 1, self.random.choice([1, 1, 6]), 2])[0]()

    def finish(self):
        """With working models and tools, and a caller who answers, everything comes to an end."""
        for _ in range(1_000):
            if not work.due(self.state):
                return
            if work.waits_for_others(self.state) and self.state.run.suspended:
                assert self.send(cmd.ResumePending(agent=HOST))["pending"]
            elif work.waits_for_others(self.state):
                self.send(cmd.Approve(approval_id=self.state.run.open_calls[0].wait.approval_id, allow=True))
            self.turn_goes_on(kindly=True)
            self.summary_goes_on()
            self.shell_goes_on()
            self.time_passes(5_000)
        raise AssertionError(f"still due: {work.due(self.state)}")


def check_pairing(messages):
    awaited = []
    for message in messages:
        if message.role == "toolResult":
            assert message.tool_call_id == awaited.pop(0)
            assert message.text != "(No result.)", "the log itself lacks a result"
        else:
            assert not awaited
            awaited = [block.id for block in message.content if block.type == "toolCall"]
    assert not awaited
    assert messages[0].role == "user"
    assert messages[-1].role != "assistant"


def is_second_overflow(event):
    """That gives a compaction_end with no compaction_start."""
    return event.type == "compaction_end" and "overflowed again" in (event.error_message or "")


def check_order(events):
    place = "idle"
    for number, event in enumerate(events, start=1):
        assert event.seq == number
        before, after = NESTED.get(event.type, (place, place))
        assert place == before, event
        place = after
    counts = Counter(event.type for event in events if not is_second_overflow(event))
    assert {opening: counts[opening] for opening in PAIRS} == {opening: counts[PAIRS[opening]] for opening in PAIRS}
    runs = {event.run_id for event in events} - {None}
    assert sorted(event.run_id for event in events if event.type == "agent_settled") == sorted(runs)


def check_inputs(session):
    accepted = session.events(ev.InputAccepted)
    finished = [one for event in session.events(ev.InputFinished) for one in event.input_ids]
    queued = [item.id for item in session.state.queued]
    assert sorted(finished + queued) == sorted(event.message.input_id for event in accepted)
    delivered = [event.message.input_id for event in session.events(ev.MessageEnd) if event.message.role == "user"]
    assert len(delivered) == len(set(delivered))
    assert {one for one, outcome in session.outcomes().items() if outcome == "completed"} <= set(delivered)
    for queue in ("steer", "followUp"):
        sent = [event.message.input_id for event in accepted if event.queue == queue]
        assert [one for one in delivered if one in sent] == [one for one in sent if one in delivered]


def check_conversation(session):
    """The model of it here keeps the whole conversation of every point."""
    events, at = session.events(), {0: ()}
    for event in events:
        before = at[event.to_seq if event.type == "session_rewound" else event.seq - 1]
        at[event.seq] = (*before, event.seq) if history.message_of(event) else before
    for seq in (session.state.seq, session.random.randint(1, session.state.seq)):
        visible = [one for span in history.visible_ranges(session.state.rewinds, seq) for one in span]
        assert tuple(one for one in visible if history.message_of(events[one - 1])) == at[seq]

    context = []
    for event in (events[seq - 1] for seq in at[session.state.seq]):
        if event.type == "compaction_end":
            kept = [one for one in context if one.seq >= event.result.first_kept_seq and one.type != event.type]
            context = [event, *kept]
        else:
            context.append(event)
    # A rewind may bring a refused input back, so those are left out on both sides.
    refused = {seq for record in session.records if isinstance(record, RefusedDropped) for seq in record.seqs}
    expected = [history.message_of(event) for event in context if event.seq not in refused]
    assert [entry.message for entry in session.state.context if entry.seq not in refused] == expected


@pytest.mark.parametrize("seed", range(60))
def test_whatever_happens_every_run_settles_and_no_input_is_lost_or_doubled(seed):
    session = RandomSession(seed)
    session.play()
    session.finish()

    assert session.state.at_boundary
    assert not session.state.claims
    assert session.state.closed == session.state.closing
    check_order(session.events())
    check_inputs(session)
    check_conversation(session)
