import random

import msgspec
import pytest

from turnstream.engine.file_map import Content, FileMap
from turnstream.engine.run import files
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError


def write(step, path, size=1):
    files.write(step, path, Content(f"hash of {size}", size, "5-blob"), "text/plain")


@pytest.mark.parametrize("seed", range(3))
def test_a_map_of_files_agrees_with_a_dict_and_no_step_changes_an_earlier_one(seed):
    rng, state, expected, history = random.Random(seed), State(), {}, []
    for _ in range(300):
        step, path = Step(state, 0, "n"), f"/{rng.randrange(4)}/{rng.randrange(9)}"
        if path in expected and rng.random() < 0.5:
            files.delete(step, path)
            del expected[path]
        else:
            expected[path] = rng.randrange(99)
            write(step, path, expected[path])
        history.append((state := step.state, expected.copy()))
    for state, sizes in history:
        found = msgspec.json.decode(msgspec.json.encode(state.files), type=FileMap)
        assert {file.path: file.size for file in found.listed()} == sizes
        assert (found.count, found.size_bytes) == (len(sizes), sum(sizes.values()))


def test_the_limits_count_what_a_write_adds(monkeypatch):
    monkeypatch.setattr(files, "MAX_WORKSPACE_FILES", 2)
    monkeypatch.setattr(files, "MAX_WORKSPACE_BYTES", 10)
    step = Step(State(), 0, "n")
    for path, size in [("/a", 5), ("/b", 5), ("/a", 5)]:
        write(step, path, size)
    for path, size, limit in [("/c", 0, "2 files"), ("/a", 6, "10 bytes")]:
        with pytest.raises(CommandError, match=limit):
            write(step, path, size)


def test_a_writer_that_slept_through_the_sweep_cannot_log_the_blob_that_was_dropped():
    step = Step(State(), 0, "n")
    assert files.give_up_blob(step, "5-blob", 5, None, kept=())
    with pytest.raises(CommandError, match="took too long"):
        write(step, "/a")
