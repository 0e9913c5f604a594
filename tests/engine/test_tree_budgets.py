"""A budget covers a run and all that descends from it."""

import random
from contextlib import suppress

import pytest

from tests.engine.family import Family
from tests.engine.story import call
from turnstream.engine import loop
from turnstream.engine.commands import lifecycle
from turnstream.engine.fold import fold
from turnstream.engine.run import calls, work
from turnstream.engine.run.answers import Answer
from turnstream.engine.waiting import children, effects, permits, waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import TextContent, Usage

SMALL = {"max_tokens": 100, "rates": (0.01, 0.01), "lost_call_usage": None}


def fan_out(count, child_policy=SMALL, background=False, **budget):
    family, ids = Family(child_policy, **SMALL | budget), [f"c{number}" for number in range(count)]
    family.parent.user_says("Go.")
    family.parent.model_says(*(call(one, "helper") for one in ids))
    return family, family.parent, [family.hand_over(family.parent, one, background=background) for one in ids]


def calling(members):
    return [member for member in members if isinstance(member.action, loop.CallModel)]


def spend(member, tokens, *parts):
    usage = Usage(output=tokens, total_tokens=tokens, cost=tokens / 100)
    member.model_gives(Answer(list(parts) or [TextContent(text="Done.")], usage))


def error_codes(member):
    return [event.error_code for event in member.events(ev.InputFinished)]


@pytest.mark.parametrize("budget", [{"run_tokens": 250}, {"session_tokens": 250}, {"run_cost": 2.5}], ids=str)
def test_parallel_children_share_one_budget(budget):
    family, parent, helpers = fan_out(10, **budget)
    assert len(calling(helpers)) == 3  # The third is let through, as the other two may leave something.

    for helper in calling(helpers):
        spend(helper, 100)
    family.deliver()

    assert [error_codes(helper) for helper in helpers] == [[None]] * 3 + [["budget_exceeded"]] * 7
    assert (error_codes(parent), parent.state.usage.total_tokens) == (["budget_exceeded"], 300)


def test_what_a_child_leaves_unused_comes_back_so_that_200_can_work_ten_at_a_time():
    family = Family(SMALL, run_tokens=3_200, **SMALL)
    family.parent.user_says("Go.")
    ids = [f"c{number}" for number in range(200)]
    family.parent.model_says(*(call(one, "helper") for one in ids))

    for first in range(0, 200, 10):
        helpers = [family.hand_over(family.parent, one) for one in ids[first : first + 10]]
        assert calling(helpers) == helpers
        for helper in helpers:
            spend(helper, 10)
        family.deliver()
    spend(family.parent, 10)

    assert (error_codes(family.parent), family.parent.state.usage.total_tokens) == ([None], 2_010)


def test_a_child_that_waits_for_a_person_holds_nothing_and_its_sibling_may_use_all_the_rest():
    family, _, [asker, worker] = fan_out(2, run_tokens=1_000)
    spend(asker, 10, call("q", "ask_user"))
    asker.tool_defers("q", "question")

    for _ in range(9):
        spend(worker, 100, call("t"))
        worker.tool_returns("t", "More.")
        family.deliver()
    spend(worker, 80)

    assert error_codes(worker) == [None]


def test_a_child_has_a_budget_of_its_own_too():
    family, parent, [child] = fan_out(1, SMALL | {"run_tokens": 50}, run_tokens=1_000)

    spend(child, 60, call("t"))
    child.tool_returns("t", "More.")
    family.deliver()

    assert (error_codes(child), calling([parent])) == (["budget_exceeded"], [parent])


def test_the_run_that_a_report_starts_uses_the_same_budget_and_a_callers_next_run_does_not():
    family, parent, [child] = fan_out(1, background=True, run_tokens=250)
    spend(parent, 100)
    spend(child, 150)
    family.deliver()

    parent.exchange("Something else.")

    assert (error_codes(parent), parent.state.origin_usage) == ([None, "budget_exceeded", None], {})


@pytest.mark.parametrize(("by_tool", "code"), [(True, "budget_exceeded"), (False, None)])
def test_the_runs_of_a_tools_timer_use_one_budget_and_those_of_a_callers_timer_one_each(by_tool, code):
    parent = Family(run_tokens=150).parent
    parent.user_says("Watch it.")
    (parent.tool_sends if by_tool else parent.send)(cmd.Schedule(timer_id="t", message="Look.", cron="* * * * *"))
    spend(parent, 100)

    for _ in range(2):
        parent.time_passes(60_000)
        for member in calling([parent]):
            spend(member, 100)

    assert error_codes(parent)[-2:] == [None, code]


def test_a_tools_recurring_timers_share_a_budget_that_is_renewed_once_a_day():
    parent = Family(run_tokens=150).parent
    parent.user_says("Remind me every day.")
    for timer_id in "abc":
        parent.tool_sends(cmd.Schedule(timer_id=timer_id, message="Look.", cron="0 9 * * *"))
    spend(parent, 100)

    for days in range(1, 4):
        parent.time_passes(86_400_000)
        while calling([parent]):
            spend(parent, 100)
        assert parent.state.usage.total_tokens == 100 + 200 * days
        assert error_codes(parent)[-1] == "budget_exceeded"


def test_the_timer_of_a_child_that_has_answered_still_uses_its_parents_budget():
    family, parent, [child] = fan_out(1, run_tokens=250)
    child.tool_sends(cmd.Schedule(timer_id="t", message="Look.", cron="* * * * *"))
    spend(child, 100)
    family.deliver()
    spend(parent, 100)

    for _ in range(2):
        child.time_passes(60_000)
        family.deliver()
        for member in calling([child]):
            spend(member, 100)
    child.send(cmd.Unschedule(timer_id="t"))
    family.deliver()

    assert (error_codes(child), len(parent.events(ev.ToolExecutionEnd))) == ([None, None, "budget_exceeded"], 1)
    assert (parent.state.usage.total_tokens, parent.state.children) == (300, {})


@pytest.mark.parametrize(("hours", "runs"), [(24, 5), (1, 2)])
def test_a_timer_that_sets_itself_again_has_one_budget_a_day(hours, runs):
    parent = Family(run_tokens=150).parent
    parent.user_says("Remind me.")

    for _ in range(5):
        if calling([parent]):
            parent.tool_sends(cmd.Schedule(timer_id="t", message="Look.", after_s=hours * 3_600))
            spend(parent, 100)
        parent.time_passes(hours * 3_600_000)

    assert parent.state.usage.total_tokens == 100 * runs


def test_the_timers_of_children_that_have_answered_share_a_budget_that_is_renewed_once_a_day():
    family, parent, kids = fan_out(3, run_tokens=50)
    while busy := calling(kids):
        busy[0].tool_sends(cmd.Schedule(timer_id="t", message="Look.", cron="0 9 * * *"))
        spend(busy[0], 1)
        family.deliver()
    spend(parent, 1_000)

    for days in range(1, 4):
        for member in (parent, *kids):
            member.time_passes(86_400_000)
        family.deliver()
        while busy := calling(kids):
            spend(busy[0], 1_000)
            family.deliver()
        assert parent.state.usage.total_tokens == 1_003 + 1_000 * days


def test_a_model_with_no_price_cannot_run_under_a_budget_in_money():
    family, _, [child] = fan_out(1, {"rates": None}, run_cost=5.0)
    unpriced = Family(run_cost=5.0, rates=None).parent
    unpriced.user_says("Go.")
    family.deliver()

    for member in (child, unpriced):
        assert "has no price" in member.events(ev.InputFinished)[0].error_message


def test_a_child_whose_parent_is_gone_fails_instead_of_waiting():
    _, _, [_, waiting] = fan_out(2, run_tokens=50)

    waiting.commit(permits.lose_parent)
    waiting.work()

    assert error_codes(waiting) == ["budget_exceeded"]


def test_a_child_that_is_imported_from_before_its_permit_came_asks_again():
    family, _, [first, waiting] = fan_out(2, run_tokens=50)
    exported = waiting.state
    spend(first, 1)
    family.deliver()

    waiting.state, waiting.action, waiting.now_ms = exported, None, waiting.now_ms + 1_000
    waiting.commit(lambda step: lifecycle.adopt(step, exported.session_id))
    waiting.work()
    family.deliver()

    assert calling([waiting])


def test_a_tree_with_no_budget_asks_for_nothing_and_stays_in_format_2():
    _, parent, [child] = fan_out(1)

    assert (calling([child]), parent.state.format, child.state.format) == ([child], 2, 2)


def move(family, member, chance, used, *, greedy):
    """One move of a session's model, tools or clock. A greedy one always leaves more work behind."""
    state, luck = member.state, chance.random()
    if luck < 0.02:
        member.crash_and_replay()
    elif luck < 0.03 and member is not family.parent and not greedy:
        with suppress(CommandError):
            member.send(cmd.Abort(queue="clear"))
    elif isinstance(member.action, loop.CallModel):
        used.append(chance.randint(1, SMALL["max_tokens"]))
        count = chance.randint(0 if state.run.turns else greedy, 3) if greedy or len(used) < 25 else 0
        spend(member, used[-1], *(call(f"c{number}", "helper") for number in range(count)))
    elif member.action and (runnable := calls.runnable(state.run)) and not state.run.abort:
        chosen = chance.choice(runnable).id
        if luck < 0.7:
            args = {"task": "Look.", "background": chance.random() < 0.4}
            member.advance(lambda step: children.spawn(step, chosen, args, member.policy, None))
        elif luck < 0.8:
            member.tool_defers(chosen)
        else:
            member.tool_sends(cmd.Schedule(timer_id=chosen, message="Again.", after_s=chance.randint(0, 5)))
            member.tool_returns(chosen, "Set.")
    elif member.action:
        member.advance()
    elif jobs := [one.wait for one in waits.waiting_calls(state) if one.wait.kind == "result"]:
        member.send(cmd.Resolve(wait_id=jobs[0].wait_id, content="Done."))
    else:
        member.time_passes(60_000)


def play_to_the_end(family, chance, *, greedy):
    """Effects come late and more than once, and so do looks at children. Returns what each model call used."""
    used, looks = [], []
    family.parent.user_says("Go.")
    for _ in range(20_000):
        if not (busy := [member for member in family.members.values() if work.due(member.state)]):
            return used
        member = chance.choice(busy)
        if member.state.spawned_by and chance.random() < 0.1:
            looks.append((member.state, children.progress_of(member.state)))
            state, progress = looks.pop(chance.randrange(len(looks))) if chance.random() < 0.8 else looks[0]
            family.members[state.spawned_by.session_id].commit(
                lambda step, state=state, progress=progress: children.hear(
                    step, state.session_id, progress, reported=False
                )
            )
        elif member.state.effects and chance.random() < 0.5:
            effect = chance.choice(list(effects.by_target(member.state).values()))[0]
            family.deliver_one(member, effect)
            if chance.random() < 0.7:
                member.commit(lambda step, effect=effect: effects.delivered(step, [effect.id]))
        else:
            move(family, member, chance, used, greedy=greedy)
    raise AssertionError("The tree never came to rest.")


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_that_never_stops_by_itself_passes_its_budget_by_at_most_one_call(seed):
    chance = random.Random(seed)
    limit = chance.randint(200, 2_000)
    budget = chance.choice([{"run_tokens": limit}, {"session_tokens": limit}, {"run_cost": limit / 100}])
    family = Family(SMALL | chance.choice([{}, {"run_tokens": 600}]), **SMALL | budget)

    used = play_to_the_end(family, chance, greedy=True)

    assert family.parent.state.usage.total_tokens == sum(used) < limit + SMALL["max_tokens"]
    if "run_tokens" not in family.child_policy and any(map(any, map(error_codes, family.members.values()))):
        assert sum(used) >= limit
    for member in family.members.values():
        assert (member.state.permits, member.state.children) == ({}, {})
        assert fold(member.records) == member.state


@pytest.mark.parametrize("seed", range(15))
def test_no_session_is_refused_under_a_budget_that_is_just_enough(seed):
    chance, limit = random.Random(seed), 3_500
    family = Family(SMALL, run_tokens=limit, **SMALL)

    used = play_to_the_end(family, chance, greedy=False)

    refused = [member for member in family.members.values() if "budget_exceeded" in error_codes(member)]
    assert sum(used) >= limit if refused else sum(used) < limit + SMALL["max_tokens"]
    assert family.parent.state.usage.total_tokens == sum(used)
