import pytest

from turnstream.engine import notes
from turnstream.engine.state import Child
from turnstream.protocol.events import SessionInfoChanged
from turnstream.protocol.messages import Usage


def count_a_childs_tokens(step, tokens):
    """A child's usage reaches its parent in notes, which need not come with an event."""
    child = Child(id="child", agent="default", call_id="call", run_id="ended", seq=1, wait_id="ended")
    step.note(notes.ChildAdded(child=child))
    step.note(notes.ChildHeard(child_id="child", seq=1, total=Usage(output=tokens)))
    step.note(notes.ChildRemoved(child_id="child"))


@pytest.mark.parametrize("at_head", [True, False])
async def test_a_fork_starts_from_the_notes_that_it_copies_and_no_others(rig, at_head):
    parent = await rig.session()
    log = await rig.store.logs.current(parent)

    def rename_and_count(step):
        step.emit(SessionInfoChanged(name="point"))
        count_a_childs_tokens(step, 7)

    await log.commit(rename_and_count)
    point = log.state.seq
    await log.commit(lambda step: count_a_childs_tokens(step, 100))
    if not at_head:
        await log.commit(lambda step: step.emit(SessionInfoChanged(name="later")))

    fork = await rig.fork(parent, seq=point)
    cached = await rig.state(fork)
    await rig.start()
    assert cached["usage"]["output"] == 7
    assert await rig.state(fork) == cached
