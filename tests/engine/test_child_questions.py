"""A sub-agent's question behaves as its parent's own does."""

import pytest

from tests.engine.family import Family
from tests.engine.story import call
from turnstream.engine.waiting import children
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import File


def asking(count=1, depth=1):
    """A parent, and its descendants at this depth, each of which has asked a question."""
    family = Family()
    family.parent.user_says("Go.")
    askers = [family.parent]
    for width in [1] * (depth - 1) + [count]:
        [parent], ids = askers, [f"c{number}" for number in range(width)]
        parent.model_says(*(call(one, "helper") for one in ids))
        askers = [family.hand_over(parent, one) for one in ids]
    for asker in askers:
        asker.model_says(call("q", "ask_user"))
        asker.tool_defers("q", "question")
        family.deliver()
    return family, family.parent, askers


def nudge(story, after_s=60):
    story.send(cmd.Schedule(timer_id="nudge", message="Remind them.", after_s=after_s, cancel_on_input=True))


@pytest.mark.parametrize("depth", [1, 2])
def test_two_messages_in_a_row_answer_two_questions(depth):
    family, parent, askers = asking(2, depth)

    parent.user_says("Red.")
    parent.user_says("Size M.")
    family.deliver()

    assert [asker.model_sees()[-1] for asker in askers] == ["result q: Red.", "result q: Size M."]
    assert len(parent.events(ev.WaitEnded)) == 2


def test_a_report_from_before_the_answer_does_not_ask_the_question_again():
    _, parent, [child] = asking()
    child.send(cmd.SetSessionName(name="Later than what the parent has heard."))
    progress = children.progress_of(child.state)
    parent.user_says("Size M.")

    parent.commit(lambda step: children.hear(step, child.state.session_id, progress, reported=True))

    assert parent.state.child_waits == {}


@pytest.mark.parametrize("depth", [1, 2])
def test_the_files_of_an_answer_reach_the_one_that_asked(depth):
    family, parent, [asker] = asking(depth=depth)

    parent.user_says("Here.", files=[File.of("invoices.csv", "id\nINV-4471\n")])
    family.deliver()

    assert "INV-4471" in "\n".join(asker.model_sees())


@pytest.mark.parametrize("depth", [1, 2])
def test_an_answer_by_resolve_cancels_the_parents_reminder(depth):
    family, parent, [asker] = asking(depth=depth)
    nudge(parent)

    asker.send(cmd.Resolve(wait_id=asker.wait_id("q"), content="Size M."))
    family.deliver()

    assert parent.state.timers == {}


@pytest.mark.parametrize("depth", [1, 2])
def test_the_parents_reminder_ends_the_question_and_reaches_the_one_that_asked(depth):
    family, parent, [asker] = asking(depth=depth)
    nudge(parent)

    parent.time_passes(60_000)
    family.deliver()

    assert asker.model_sees()[-1].endswith("Remind them.")
    assert [item.message.text for item in parent.state.steering] == ["Remind them."]


def test_a_question_that_the_childs_own_timer_ends_is_no_reply():
    family, parent, [child] = asking()
    nudge(parent, after_s=600)
    nudge(child)

    child.time_passes(60_000)
    family.deliver()

    assert (parent.state.child_waits, list(parent.state.timers)) == ({}, ["nudge"])


def test_a_parent_shows_only_the_oldest_of_a_childs_many_questions_until_those_are_answered(monkeypatch):
    monkeypatch.setattr(children, "MAX_SHOWN_CHILD_WAITS", 2)
    family, parent, [child] = asking()
    parent.user_says("Size M.")
    family.deliver()
    child.model_says(*(call(one, "ask_user") for one in "abc"))
    wait_ids = [child.tool_defers(one, "question") for one in "cba"]
    family.deliver()
    assert list(parent.state.child_waits) == wait_ids[:2]

    family.send("s", cmd.Resolve(wait_id=wait_ids[0], content="Red."))
    family.deliver()

    assert list(parent.state.child_waits) == wait_ids[1:]
