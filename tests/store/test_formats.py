"""Every stored type and field either was in the first release, or says since which format it exists."""

from pathlib import Path
from typing import Annotated, ClassVar, get_args

import msgspec

from turnstream.engine.notes import RECORD_TYPES, Record
from turnstream.engine.state import State
from turnstream.protocol.formats import format_of, marked_format, since
from turnstream.store.log import snapshots

LINES = (Path(__file__).parent / "format_1" / "vocabulary.txt").read_text().splitlines()
RELEASED = {name: fields for name, *fields in map(str.split, LINES)}
# The release also looks at `args` and `metadata`, but leaves an object there as it is.
REFERENCES_TO_THE_RELEASE = {"message", "messages", "toolResults", "text", "usage", "steering", "followUp", "result"}


def unmarked(hint):
    """Whatever lies within a marked type or field is covered by that mark."""
    if not (isinstance(hint, type) and issubclass(hint, msgspec.Struct)):
        return {name for inner in get_args(hint) for name in unmarked(inner)}
    if hint.__name__ not in RELEASED:
        return set() if "since_format" in vars(hint) else {hint.__name__}
    found = set()
    for field in msgspec.structs.fields(hint):
        if field.encode_name in RELEASED[hint.__name__]:
            found |= unmarked(field.type)
        elif not marked_format(field.type):
            found.add(f"{hint.__name__}.{field.name}")
    return found


def test_whatever_is_new_says_since_which_format_it_exists():
    assert unmarked(Record) == set(), "See protocol/formats.py."


def test_what_only_informs_avoids_the_names_that_the_release_takes_for_references():
    for kind in RECORD_TYPES.values():
        for field in msgspec.structs.fields(kind):
            new = field.encode_name not in RELEASED.get(kind.__name__, ())
            if new and max(getattr(kind, "since_format", 1), marked_format(field.type) or 1) == 1:
                assert field.encode_name not in REFERENCES_TO_THE_RELEASE, kind


def test_a_record_needs_the_highest_format_of_what_it_holds():
    class Part(msgspec.Struct):
        note: Annotated[str, since(1)] = ""
        limit: Annotated[int | None, since(3)] = None

    class Whole(msgspec.Struct):
        parts: list[Part]

    class New(Whole):
        since_format: ClassVar[int] = 2

    records = [Whole([Part(note="hello")]), New([Part()]), Whole([Part(), Part(limit=0)])]
    assert [format_of(record) for record in records] == [1, 2, 3]


def test_the_key_of_a_snapshot_changes_with_any_field_of_the_state(monkeypatch):
    def key_with(state_type):
        monkeypatch.setattr(snapshots, "Snapshot", msgspec.defstruct("Snapshot", [("state", state_type)]))
        return snapshots.key.__wrapped__()

    same, grown = (msgspec.defstruct("State", fields, bases=(State,)) for fields in ([], [("more", int, 0)]))
    assert key_with(same) == key_with(same) != key_with(grown)
