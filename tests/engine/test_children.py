"""Sub-agents. Every effect in these stories is delivered twice."""

import random
from contextlib import suppress

import pytest

from tests.engine.family import Family
from tests.engine.story import call
from turnstream.engine import loop
from turnstream.engine.commands import lifecycle
from turnstream.engine.fold import fold
from turnstream.engine.run import calls, work
from turnstream.engine.state import wait_id_of
from turnstream.engine.waiting import children, effects, waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_CHILD_DEPTH, MAX_WORKING_CHILDREN


def with_child(background=False, **policy):
    family = Family(**policy)
    family.parent.user_says("Go.")
    family.parent.model_says(call("a", "helper"), tokens=10)
    return family, family.parent, family.hand_over(family.parent, "a", background=background)


def test_a_call_makes_one_child_whose_answer_is_its_result_and_whose_tokens_count():
    family, parent, child = with_child()
    assert (len(family.members), parent.state.claims, child.model_sees()) == (2, {}, ["user: Look."])
    assert child.state.spawned_by == ev.SpawnedBy(session_id="s", tool_call_id="a")

    child.model_says("Found.", tokens=30)
    family.deliver()
    parent.model_says("Done.", tokens=5)

    assert "result a: Found." in parent.model_sees()
    assert parent.events(ev.InputFinished)[0].usage.total_tokens == parent.state.usage.total_tokens == 45


def test_in_the_background_the_call_returns_at_once_and_the_answer_is_one_follow_up():
    family, parent, child = with_child(background=True)
    parent.model_says("I have asked.")
    assert parent.status == "idle"

    child.model_says("Found.")
    family.deliver()

    assert parent.model_sees()[-1].endswith("reports:]\nFound.")
    assert len(parent.events(ev.InputAccepted)) == 2


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        (lambda parent, child: child.model_fails("final"), "It failed: It is final."),
        (lambda parent, child: child.user_aborts(), "It was stopped."),
        (lambda parent, child: (child.send(cmd.Close()), child.advance()), "It was stopped."),
        (
            lambda parent, child: parent.commit(lambda step: children.lose(step, child.state.session_id, "Gone.")),
            "Gone.",
        ),
    ],
)
def test_a_child_that_will_not_answer_ends_its_parents_wait_with_an_error(ending, told):
    family, parent, child = with_child()

    ending(parent, child)
    family.deliver()

    assert parent.events(ev.ToolExecutionEnd)[0].is_error
    assert parent.model_sees()[-1] == f"result a: The sub-agent did not finish. {told}"


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("command", [cmd.Abort(), cmd.Close(), cmd.Delete()], ids=repr)
def test_an_abort_a_close_and_a_delete_reach_the_child(background, command):
    family, parent, child = with_child(background)

    parent.send(command)
    family.deliver()
    child.model_says("Half an ans", tokens=30)
    family.deliver()

    assert [event.outcome for event in child.events(ev.InputFinished)] == ["aborted"]
    assert (parent.state.children, len(parent.events(ev.InputAccepted))) == ({}, 1)
    assert parent.state.usage.total_tokens == 40


@pytest.mark.parametrize("past_the_call", [True, False])
def test_a_rewind_stops_only_the_children_whose_calls_it_undoes(past_the_call):
    family, parent, child = with_child(background=True)
    parent.model_says("I have asked.")
    after_the_call = parent.state.seq
    parent.exchange("More.")

    parent.send(cmd.Rewind(seq=1 if past_the_call else after_the_call))
    family.deliver()

    assert bool(child.state.run.abort) == past_the_call


def test_a_fork_leaves_the_children_to_the_original():
    _, parent, _ = with_child(background=True)
    parent.model_says("I have asked.")

    parent.commit(lambda step: lifecycle.fork(step, "fork", "s", None))

    assert (parent.state.children, parent.state.child_ids, work.due(parent.state)) == ({}, (), [])


def test_a_grandchilds_approval_shows_in_each_ancestor_until_it_is_answered():
    family, parent, child = with_child()
    child.model_says(call("b", "helper"))
    grandchild = family.hand_over(child, "b")
    grandchild.model_says(call("c", "refund"))
    approval_id = grandchild.tool_asks("c")
    family.deliver()

    [shown] = parent.events(ev.ApprovalRequested)
    assert (shown.approval_id, shown.tool_name, shown.child_id) == (approval_id, "refund", child.state.session_id)
    assert parent.status == "awaiting_approval"

    family.send("s", cmd.Approve(approval_id=approval_id, allow=False, actor="ann"))
    family.deliver()

    assert [(end.decision, end.actor) for end in parent.events(ev.ApprovalResolved)] == [("denied", "ann")]
    assert parent.status == "running"


def test_a_childs_approval_that_the_parent_shows_as_aborted_is_not_passed_on():
    family, parent, child = with_child()
    child.model_says(call("c", "refund"))
    approval_id = child.tool_asks("c")
    family.deliver()

    parent.user_aborts()

    assert child.status == "awaiting_approval"
    with pytest.raises(CommandError, match="it was aborted"):
        family.send("s", cmd.Approve(approval_id=approval_id, allow=True))


def test_the_next_message_to_the_parent_answers_its_childs_question():
    family, parent, child = with_child()
    child.model_says(call("q", "ask_user"))
    child.tool_defers("q", "question")
    family.deliver()

    parent.user_says("Size M.")
    family.deliver()

    assert child.model_sees()[-1] == "result q: Size M."
    assert parent.state.child_waits == {}


def test_only_the_child_can_end_the_wait_for_it():
    _, parent, _ = with_child()

    with pytest.raises(CommandError, match="Steer or abort"):
        parent.send(cmd.Resolve(wait_id=parent.wait_id("a"), content="Forged."))


def test_a_child_stops_at_what_is_left_of_its_parents_budget():
    family, parent, child = with_child(run_tokens=100)

    child.model_says(call("b"), tokens=90)
    child.tool_returns("b", "B")
    family.deliver()

    assert [one.events(ev.InputFinished)[0].error_code for one in (child, parent)] == ["budget_exceeded"] * 2


def test_depth_is_bounded():
    family, _, deepest = with_child()
    while True:
        deepest.model_says(call("a", "helper"))
        if not (deeper := family.hand_over(deepest, "a")):
            break
        deepest = deeper

    assert len(family.members) == 1 + MAX_CHILD_DEPTH
    assert "nest at most" in deepest.model_sees()[-1]


@pytest.mark.slow
def test_the_number_at_work_is_bounded():
    family = Family()
    family.parent.user_says("Go.")
    ids = [f"c{number}" for number in range(MAX_WORKING_CHILDREN + 1)]
    family.parent.model_says(*(call(one, "helper") for one in ids))

    made = [family.hand_over(family.parent, one) for one in ids]

    assert made.index(None) == MAX_WORKING_CHILDREN


def act(family, member, chance, *, kindly=False):
    """One move of a session's model, tools or callers."""
    luck, state = 1 if kindly else chance.random(), member.state
    if luck < 0.04:
        member.crash_and_replay()
    elif luck < 0.08:
        with suppress(CommandError):
            member.send(chance.choice([cmd.Abort(), cmd.Steer(message="Hm."), cmd.Rewind(seq=1), cmd.Retry()]))
    elif isinstance(member.action, loop.CallModel):
        if luck < 0.15:
            member.model_fails("final")
        elif luck < 0.6 and len(family.members) < 12:
            member.model_says(*(call(f"c{n}", "helper") for n in range(chance.randint(1, 2))), tokens=1)
        else:
            member.model_says("An answer.", tokens=1)
    elif member.action and (runnable := calls.runnable(state.run)) and not state.run.abort:
        chosen = chance.choice(runnable)
        if luck < 0.7:
            args = {"task": "Look.", "background": chance.random() < 0.3}
            member.advance(lambda step: children.spawn(step, chosen.id, args, member.policy, None))
        elif luck < 0.8 and not chosen.approved:
            member.tool_asks(chosen.id)
        elif luck < 0.9:
            member.tool_defers(chosen.id, "question")
        else:
            member.tool_returns(chosen.id, "R")
    elif member.action:
        member.advance()
    elif own := [one.wait for one in waits.waiting_calls(state) if not one.wait.child_id]:
        if isinstance(own[0], ev.ApprovalRequested):
            member.send(cmd.Approve(approval_id=wait_id_of(own[0]), allow=True))
        else:
            member.send(cmd.Resolve(wait_id=wait_id_of(own[0]), content="Yes."))
    else:
        member.work()


@pytest.mark.parametrize("seed", range(40))
def test_however_effects_are_delayed_and_repeated_every_child_is_heard_once_and_none_is_orphaned(seed):
    chance, family = random.Random(seed), Family()
    for _ in range(250):
        member = chance.choice(list(family.members.values()))
        if member is family.parent and not member.state.run:
            member.user_says("Go.")
        elif member.state.effects and chance.random() < 0.5:
            effect = chance.choice(list(effects.by_target(member.state).values()))[0]
            family.deliver_one(member, effect)
            if chance.random() < 0.6:
                member.commit(lambda step, effect=effect: effects.delivered(step, [effect.id]))
        else:
            act(family, member, chance)
    for _ in range(200):
        family.deliver()
        if not (busy := [member for member in family.members.values() if work.due(member.state)]):
            break
        for member in busy:
            act(family, member, chance, kindly=True)

    assert not busy
    for member in family.members.values():
        state = member.state
        assert (state.children, state.child_waits, fold(member.records)) == ({}, {}, state)
        assert set(state.child_ids) == {
            key
            for key, one in family.members.items()
            if (by := one.state.spawned_by) and by.session_id == state.session_id
        }
        reports = [
            event.message.metadata["childId"] for event in member.events(ev.InputAccepted) if event.message.metadata
        ]
        assert len(reports) == len(set(reports))
        started, ended = ([event.wait_id for event in member.events(kind)] for kind in (ev.WaitStarted, ev.WaitEnded))
        assert sorted(started) == sorted(ended) == sorted(set(ended))
