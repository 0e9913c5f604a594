"""Messages that a session sends itself later."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.engine.story import call
from turnstream.engine.commands import lifecycle
from turnstream.engine.run import work
from turnstream.engine.validation import validate
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_QUEUED_INPUTS, MAX_TIMERS

HOUR_MS = 3_600_000
BERLIN = ZoneInfo("Europe/Berlin")


def schedule(story, timer_id="t", **fields):
    validate(command := cmd.Schedule(timer_id=timer_id, message="Any news?", **fields))
    return story.send(command)["dueAt"]


def ticks(story, line, start, count):
    story.now_ms = int(datetime.fromisoformat(start).replace(tzinfo=BERLIN).timestamp() * 1000)
    schedule(story, cron=line, timezone="Europe/Berlin")
    for _ in range(count):
        story.time_passes(story.state.timers["t"].due_at - story.now_ms)
        story.model_says("None.")
    return [f"{datetime.fromtimestamp(e.time / 1000, BERLIN):%m-%d %H:%M%z}" for e in story.events(ev.TimerFired)]


def test_a_timer_fires_once_and_not_early(story):
    due_at = schedule(story, after_s=60, actor="desk", metadata={"why": "nudge"})
    assert (story.status, work.unclaimed(story.state)) == ("idle", [work.Due("wait", at_ms=due_at)])
    story.time_passes(59_999)
    assert story.events(ev.TimerFired) == []

    story.time_passes(1)
    story.crash_and_replay()
    story.time_passes(HOUR_MS)

    [fired], [accepted] = story.events(ev.TimerFired), story.events(ev.InputAccepted)
    message = accepted.message
    assert (message.input_id, message.actor, message.metadata) == (fired.input_id, "desk", {"why": "nudge"})
    assert (story.model_sees(), story.state.timers) == (["user: [desk]: Any news?"], {})


def test_during_a_run_it_fires_on_time_as_a_follow_up(story):
    schedule(story, after_s=60)
    story.user_says("Go.")

    story.time_passes(60_000)

    assert [item.message.text for item in story.state.follow_up] == ["Any news?"]


def test_it_ends_an_open_question_which_it_would_otherwise_wait_behind(story):
    schedule(story, after_s=60)
    story.user_says("Go.")
    story.model_says(call("a"))
    story.tool_defers("a", "question")

    story.time_passes(60_000)

    assert story.model_sees()[-1] == "user: Any news?"


def test_the_same_id_replaces(story):
    schedule(story, after_s=60)
    due_at = schedule(story, after_s=120)

    story.time_passes(60_000)

    assert (story.events(ev.TimerFired), work.deadline_ms(story.state)) == ([], due_at)


def test_a_callers_input_cancels_only_the_timers_that_ask_for_it_and_a_timers_input_cancels_none(story):
    schedule(story, "nudge", after_s=600, cancel_on_input=True)
    schedule(story, "first", after_s=1)
    schedule(story, "kept", after_s=600)
    story.time_passes(1_000)
    assert list(story.state.timers) == ["nudge", "kept"]

    story.user_steers("Here I am.")

    assert [(event.timer_id, event.reason) for event in story.events(ev.TimerCancelled)] == [("nudge", "input")]


def test_an_abort_a_compaction_and_a_rewind_keep_timers_a_fork_has_none_and_a_close_cancels_them(story):
    schedule(story, after_s=60)
    story.user_says("Go.")
    story.user_aborts()
    story.send(cmd.Compact())
    story.send(cmd.Abort())
    story.send(cmd.Rewind(seq=1))
    assert list(story.state.timers) == ["t"]

    original = story.state
    story.commit(lambda step: lifecycle.fork(step, "fork", "s", None))
    assert story.state.timers == {}

    story.state = original
    story.send(cmd.Close())
    assert [event.reason for event in story.events(ev.TimerCancelled)] == ["closed"]
    assert work.due(story.state) == []


@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("0 9 * * MON", "2027-03-21T12:00", ["03-22 09:00+0100", "03-29 09:00+0200"]),
        ("30 2 * * *", "2027-03-27T12:00", ["03-28 03:00+0200", "03-29 02:30+0200"]),
        ("30 2 * * *", "2027-10-30T12:00", ["10-31 02:30+0200", "11-01 02:30+0100"]),
    ],
    ids=["weekly", "a skipped hour", "a repeated hour"],
)
def test_cron_keeps_the_local_time_across_a_change_of_clocks(story, line, start, expected):
    assert ticks(story, line, start, 2) == expected


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2027-03-28T01:00", ["03-28 01:30+0100", "03-28 03:30+0200"]),
        ("2027-10-31T01:45", ["10-31 02:30+0200", "10-31 02:30+0100"]),
    ],
)
def test_a_line_with_a_star_for_its_hour_keeps_its_interval_across_a_change_of_clocks(story, start, expected):
    assert ticks(story, "30 * * * *", start, 2) == expected


@pytest.mark.parametrize(
    ("line", "days"),
    [
        ("0 9 * * SAT-SUN", [5, 6, 12, 13]),
        ("0 9 * * mon-sun", [5, 6, 7, 8]),
        ("0 9 * * 6-0,WED", [5, 6, 9, 12]),
        ("0 9 * * FRI-MON", [5, 6, 7, 11]),
        ("0 9 * * FRI-TUE/2", [6, 8, 11, 13]),
        ("0 9 * * 7-1", [6, 7, 13, 14]),
        ("@daily", [6, 7, 8, 9]),
        (" @Weekly", [6, 13, 20, 27]),
    ],
)
def test_shorthands_and_ranges_over_the_end_of_the_week(story, line, days):
    saturday = "2027-06-05T08:00"
    assert [int(tick[3:5]) for tick in ticks(story, line, saturday, 4)] == days


def test_a_host_that_lacks_the_zone_leaves_the_timer_to_another_and_goes_on(story, monkeypatch):
    schedule(story, cron="0 * * * *", timezone="Europe/Berlin")
    story.now_ms += HOUR_MS
    with monkeypatch.context() as patch:
        patch.setattr("turnstream.engine.waiting.cron.ZoneInfo", {}.__getitem__)
        story.exchange("Hello.")
    assert list(story.outcomes().values()) == ["completed"]

    story.time_passes(60_000)

    assert (len(story.events(ev.TimerFired)), story.state.timers["t"].due_at) == (1, 2 * HOUR_MS)


def test_ticks_that_were_missed_or_that_come_while_one_is_queued_count_as_one(story):
    schedule(story, cron="0 * * * *")
    story.user_says("Go.")

    story.time_passes(100 * HOUR_MS)
    story.time_passes(HOUR_MS)

    assert len(story.events(ev.TimerFired)) == len(story.state.follow_up) == 1
    assert story.state.timers["t"].due_at == 102 * HOUR_MS


def test_a_tick_that_an_abort_left_in_the_queue_gives_way_to_the_next(story):
    schedule(story, cron="0 * * * *")
    story.user_says("Go.")
    story.time_passes(HOUR_MS)
    story.user_aborts()

    story.time_passes(HOUR_MS)

    first, second = (event.input_id for event in story.events(ev.TimerFired))
    assert (story.outcomes()[first], story.state.run.unanswered, story.state.queued) == ("cleared", (second,), ())


def test_a_timer_that_finds_the_queue_full_fires_when_there_is_room(story, monkeypatch):
    monkeypatch.setattr("turnstream.engine.run.inputs.MAX_QUEUED_INPUTS", MAX_QUEUED_INPUTS // 1_000)
    story.user_steers("Queued.")
    schedule(story, after_s=1)
    story.time_passes(1_000)
    assert story.events(ev.TimerFired) == []

    story.send(cmd.ClearQueue())
    story.time_passes(60_000)

    assert len(story.events(ev.TimerFired)) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"after_s": 1, "cron": "* * * * *"}, "exactly one"),
        ({"cron": "* * * * * *"}, "Wrong number of fields"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 30 2 *"}, "cannot be used"),
        ({"cron": "0 9 * * *", "timezone": "Berlin"}, "no time zone"),
        ({"cron": "0 9 * * *", "timezone": "../etc/passwd"}, "no time zone"),
        ({"cron": "0 9 * * *", "timezone": "Europe"}, "no time zone"),
        ({"after_s": 1, "timezone": "UTC"}, "goes with `cron`"),
        ({"at": 1_800_000_000}, "in seconds"),
        ({"at": 10**15}, "ten years"),
    ],
)
def test_a_bad_time_is_refused_and_changes_nothing(story, fields, cause):
    with pytest.raises(CommandError, match=cause):
        schedule(story, **fields)
    assert story.news() == ""


def test_timers_are_bounded(story):
    for number in range(MAX_TIMERS):
        schedule(story, f"t{number}", after_s=60)

    with pytest.raises(CommandError, match="may have 100 timers"):
        schedule(story, "more", after_s=60)
    schedule(story, "t0", after_s=1)
