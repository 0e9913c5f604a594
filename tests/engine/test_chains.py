"""Runs that start runs with no word from a caller, and the end of all of them when the session closes."""

import pytest

from tests.engine.family import Family
from tests.engine.story import call
from turnstream.engine import loop
from turnstream.engine.fold import fold
from turnstream.engine.run import work
from turnstream.engine.waiting import children, pace
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev

AGAIN = cmd.Schedule(timer_id="again", message="Check again.", after_s=0)


def sets_timer(family, member):
    member.model_says(call("a"))
    member.tool_sends(AGAIN)
    member.tool_returns("a", "Set.")


def starts_child(family, member):
    member.model_says(call("a", "helper"))
    family.hand_over(member, "a", background=True)


def loop_until_slowed(family, member, *links):
    """Have the model leave a link behind whenever it gets a message. Returns how many it has left."""
    for count in range(1_000):
        if not isinstance(member.action, loop.CallModel):
            return count
        links[count % len(links)](family, member)
        member.model_says("I will check again.")
        for child in [family.members[child_id] for child_id in member.state.children]:
            if child.action:
                child.model_says("Not yet.")
        family.deliver()
    raise AssertionError("The chain was never slowed.")


def minute_passes(family):
    for member in list(family.members.values()):
        member.time_passes(pace.INTERVAL_MS)
    for child_id in family.parent.state.children:
        family.members[child_id].model_says("Not yet.")
    family.deliver()


@pytest.mark.parametrize(
    "links",
    [[sets_timer], [starts_child], [sets_timer, starts_child]],
    ids=lambda steps: "+".join(step.__name__ for step in steps),
)
def test_a_chain_goes_on_once_a_minute_after_its_burst_until_a_caller_speaks(links):
    family = Family(max_turns=10)
    parent = family.parent
    parent.user_says("Watch the build.")

    assert loop_until_slowed(family, parent, *links) == pace.BURST + 2  # With the caller's own, and the slowed one.
    [slowed] = parent.events(ev.ChainSlowed)
    assert (slowed.until, parent.status) == (parent.now_ms + pace.INTERVAL_MS, "idle")
    assert (fold(parent.records), parent.state.format) == (parent.state, 2)

    minute_passes(family)
    assert loop_until_slowed(family, parent, *links) == 1

    parent.user_says("Hurry.")
    assert loop_until_slowed(family, parent, *links) == pace.BURST + 2


def test_a_childs_own_chain_is_slowed_sooner():
    family = Family()
    family.parent.user_says("Go.")
    family.parent.model_says(call("a", "helper"))
    child = family.hand_over(family.parent, "a")

    assert loop_until_slowed(family, child, sets_timer) == pace.CHILD_BURST + 2


def test_a_child_that_a_chain_has_started_has_no_burst():
    family = Family()
    family.parent.user_says("Go.")
    sets_timer(family, family.parent)
    family.parent.model_says("I will check again.")
    family.parent.model_says(call("a", "helper"))
    child = family.hand_over(family.parent, "a")

    assert loop_until_slowed(family, child, sets_timer) == 1


def test_what_the_runs_of_a_callers_timer_leave_behind_is_not_slowed(story):
    story.send(cmd.Schedule(timer_id="t", message="Look.", cron="* * * * *"))
    for _ in range(3):
        story.time_passes(60_000)
        for number in range(pace.BURST):
            story.tool_sends(cmd.Schedule(timer_id=f"later{number}", message="Later.", after_s=600))
        story.model_says("Set.")

    assert story.events(ev.ChainSlowed) == []


@pytest.mark.parametrize("command", [cmd.Close(), cmd.Delete()], ids=repr)
def test_nothing_goes_on_below_a_closed_session_even_in_children_that_had_answered(command, monkeypatch):
    monkeypatch.setattr(children, "CLOSED_AT_ONCE", 2)
    family, ids = Family(), ["a", "b", "c"]
    family.parent.user_says("Go.")
    family.parent.model_says(*(call(one, "helper") for one in ids))
    for child in [family.hand_over(family.parent, one) for one in ids]:
        child.model_says(call("a", "helper"))
        for member in (family.hand_over(child, "a"), child):
            member.tool_sends(cmd.Schedule(timer_id="watch", message="Look.", cron="* * * * *"))
            member.model_says("Watching.")
            family.deliver()
    family.parent.model_says("Done.")

    family.parent.send(command)
    family.deliver()

    assert [(member.state.closed, work.due(member.state)) for member in family.members.values()] == [(True, [])] * 7
