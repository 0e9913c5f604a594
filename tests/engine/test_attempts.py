"""Where an attempt takes up a call that a caller has answered."""

import pytest
from msgspec.structs import replace

from tests.engine.story import Story, call
from turnstream.engine.waiting import attempts
from turnstream.protocol import commands as cmd

GUARDED = frozenset({"user_prompt_submit"})


def calling(hooks):
    """A run with one open call. The hooks are deployed only after it began."""
    story = Story()
    story.user_says("Go.")
    story.model_says(call("c"))
    story.host = replace(story.host, hooks=sorted(hooks))
    return story


@pytest.mark.parametrize(
    ("hooks", "reason", "held"), [(GUARDED, "No.", True), (GUARDED, None, False), ((), "No.", False)]
)
def test_only_a_reason_that_a_hook_must_see_holds_a_denial_and_needs_a_newer_format(hooks, reason, held):
    story = calling(hooks)
    story.send(cmd.Approve(approval_id=story.tool_asks("c"), allow=False, reason=reason))

    assert (story.state.run.calls["c"].result is None, story.state.format) == (held, 3 if held else 1)
    if held:
        story.crash_and_replay()
        assert attempts.stage_of(story.state.run.calls["c"]) == "result"


@pytest.mark.parametrize(("kind", "source"), [("question", "answer"), ("client", "client_result"), ("result", None)])
def test_what_a_user_resolves_waits_for_the_hook_and_a_jobs_result_does_not(kind, source):
    story = calling(GUARDED)
    story.send(cmd.Resolve(wait_id=story.tool_defers("c", kind), content="Text."))

    answered = story.state.run.calls["c"]
    assert (answered.result is None, answered.resolution and answered.resolution.source) == (bool(source), source)
    assert story.state.format == 2
