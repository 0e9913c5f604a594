"""The rules of nested calls, and of a durable tool's waits."""

from tests.engine.story import call
from turnstream.engine.run import nested, work
from turnstream.engine.waiting import approvals
from turnstream.protocol import commands as cmd


def begin(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    story.commit(lambda step: nested.begin_durable(step, "a", {}))


def make(story, n):
    return story.commit(lambda step: nested.start(step, "a", "inner", {"n": n}))


def ask(story, call_id):
    story.commit(lambda step: approvals.ask(step, call_id, {}, approvals.Request()))
    return cmd.Approve(approval_id=story.state.run.calls[call_id].wait.approval_id, allow=True)


def test_a_step_sees_only_the_open_calls_however_many_have_ended(story):
    begin(story)
    for n in range(300):
        story.tool_returns(make(story, n).id, str(n))

    assert list(story.state.run.calls) == ["a"]
    assert [story.state.run.calls["a"].ended[at].result.text for at in range(300)] == list(map(str, range(300)))


def test_equal_calls_are_recalled_in_the_order_in_which_they_were_made(story):
    begin(story)
    first, second = make(story, 1), make(story, 1)
    story.tool_returns(second.id, "Second.")
    story.tool_returns(first.id, "First.")

    recall = nested.Recall(story.state.run, story.state.run.calls["a"])
    assert (recall.take("inner", {"n": True}), recall.is_complete) == (None, False)
    assert [recall.take("inner", {"n": 1}).result.text for _ in range(2)] == ["First.", "Second."]
    assert (recall.take("inner", {"n": 1}), recall.is_complete) == (None, True)


def test_a_parked_tool_needs_no_worker_until_one_of_its_calls_goes_on(story):
    begin(story)
    approve = ask(story, make(story, 1).id)
    story.commit(lambda step: nested.park(step, "a", 0))
    assert work.waits_for_others(story.state)

    story.commit(lambda step: approvals.answer(step, approve))
    assert [one.id for one in story.state.run.runnable_calls] == ["a"]


def test_a_tool_is_not_parked_if_a_call_went_on_while_it_was_being_stopped(story):
    begin(story)
    approve, other = ask(story, make(story, 1).id), make(story, 2)
    story.tool_returns(other.id, "Not yet delivered.")
    story.commit(lambda step: nested.park(step, "a", 0))
    assert not work.waits_for_others(story.state)

    story.commit(lambda step: approvals.answer(step, approve))
    story.commit(lambda step: nested.park(step, "a", 1))
    assert not work.waits_for_others(story.state)


def test_the_calls_of_a_turn_are_bounded_in_number_and_in_size(story, monkeypatch):
    monkeypatch.setattr(nested, "MAX_NESTED_CALLS", 2)
    monkeypatch.setattr(nested, "MAX_NESTED_BYTES", 1_000)
    begin(story)
    story.tool_returns(make(story, 1).id, "x" * 1_000)
    assert "in another turn" in make(story, 2)

    monkeypatch.setattr(nested, "MAX_NESTED_BYTES", 10_000)
    assert (make(story, 2).id, "in another turn" in make(story, 3)) == ("a/2", True)
