"""A commit's stored form.

Events repeat a message up to five times, so a commit keeps messages, texts and arguments in `bodies`, and the fields
that held them hold a reference: an index into this commit's bodies, or `[commit number, index]`. All of this works on
plain JSON, so that whatever copies events keeps the fields and types that it does not know.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from hashlib import blake2b, sha256
from typing import Any, NamedTuple

import msgspec

from turnstream.engine.notes import RECORD_TYPES, Record
from turnstream.protocol.wire import JsonObject, Wire, encode
from turnstream.store.format.references import Visitor, visit_message, visit_record
from turnstream.store.format.versions import check_version

Known = dict[bytes, list[int]]
"""Where each body of the current run is stored, by its digest."""

_MIN_BODY_BYTES = 12
_WAS = re.compile(rb'\{"v":\d+,"was":"([0-9a-f]{64})"')


class Envelope(Wire, frozen=True, kw_only=True):
    """`seq` is the head after this commit. `sessionId` is present where a session or its fork or import begins.

    `was` is the hash of a commit that has since been redacted. `salt` is random, and a redaction replaces it, so that
    nobody can guess what was erased from that hash.
    """

    v: int
    was: str | None = None
    id: str
    salt: str | None = None
    prev: str
    seq: int
    time: int
    session_id: str | None = None
    run_id: str | None = None
    records: list[JsonObject]
    bodies: list[Any] = msgspec.field(default_factory=list)


class Announcement(NamedTuple):
    """An event as it is sent."""

    type: str
    seq: int
    time: int
    data: bytes


class Commit:
    """`origin` is the session that wrote it, which for a fork's first commits is an ancestor."""

    def __init__(self, number: int, origin: str, data: bytes) -> None:
        self.number, self.origin, self.data = number, origin, data
        self.announcements: list[Announcement] | None = None

    @cached_property
    def hash(self) -> str:
        """What the next commit names as its `prev`. It stays the same when this one is redacted."""
        return was[1].decode() if (was := _WAS.match(self.data)) else self.digest

    @cached_property
    def digest(self) -> str:
        return sha256(self.data).hexdigest()

    @cached_property
    def seq(self) -> int:
        return parse(self.data).seq


def parse(data: bytes) -> Envelope:
    check_version(data)
    return msgspec.json.decode(data, type=Envelope)


def is_event(record: JsonObject) -> bool:
    return not record["type"].startswith("_")


def typed(record: JsonObject) -> Record | None:
    """None for a type that a later version added. It only informs, or else its commit would have a newer `v`."""
    kind = RECORD_TYPES.get(record["type"])
    return msgspec.convert(record, kind) if kind else None


def announce(records: list[JsonObject]) -> list[Announcement]:
    return [Announcement(one["type"], one["seq"], one["time"], encode(one)) for one in records if is_event(one)]


def pack(
    records: list[JsonObject],
    known: Known,
    *,
    version: int,
    number: int,
    commit_id: str,
    prev: str,
    seq: int,
    time: int,
    salt: str | None = None,
    was: str | None = None,
) -> tuple[bytes, Known]:
    """The commit's bytes, and the bodies that it adds."""
    bodies: list[Any] = []
    added: Known = {}

    def store(value: Any) -> Any:
        data = encode(value)
        if len(data) < _MIN_BODY_BYTES:
            return value
        key = _digest(data)
        if key in known:
            return known[key]
        if key not in added:
            bodies.append(value)
            added[key] = [number, len(bodies) - 1]
        return added[key][1]

    def store_details(value: Any) -> Any:
        return store({"value": value})  # Wrapped, since they may be a number or an array.

    def store_message(message: JsonObject) -> Any:
        key = _digest(encode(message))
        if key in known:
            return known[key]
        if key not in added:
            bodies.append(visit_message(message, visitor))
            added[key] = [number, len(bodies) - 1]
        return added[key][1]

    visitor = Visitor(store_message, store, store_details)
    run_id = next((record.get("runId") for record in records if is_event(record)), None)
    stored, session_id = [], None
    for record in records:
        record = visit_record(record, visitor)
        if is_event(record):
            if record["type"] in ("session_created", "session_forked", "session_imported"):
                session_id = record["sessionId"]
            del record["sessionId"], record["seq"], record["time"]
            if (own_run := record.pop("runId", None)) != run_id:
                record["runId"] = own_run
        stored.append(record)
    envelope = Envelope(
        v=version,
        was=was,
        id=commit_id,
        salt=salt,
        prev=prev,
        seq=seq,
        time=time,
        session_id=session_id,
        run_id=run_id,
        records=stored,
        bodies=bodies,
    )
    return encode(envelope), added


class Unpacked(NamedTuple):
    """`missing` are the earlier commits that were needed and not given. If there are any, the rest is incomplete."""

    records: list[JsonObject]
    missing: set[int]
    bodies: dict[int, Any]
    envelope: Envelope
    refers_to: set[int]

    @property
    def prev(self) -> str:
        return self.envelope.prev

    def known(self, number: int) -> Known:
        return {_digest(encode(body)): [number, index] for index, body in self.bodies.items()}


class _Bodies:
    """Follows references. An index alone refers to the bodies of `home`, the commit in which the reference stands."""

    def __init__(self, envelopes: Mapping[int, Envelope]) -> None:
        self._envelopes = envelopes
        self.missing: set[int] = set()
        self.loaded: dict[tuple[int, int], Any] = {}

    def load(self, value: Any, home: int, is_message: bool = False) -> Any:
        if not isinstance(value, int | list):
            return value
        number, index = (home, value) if isinstance(value, int) else value
        if number not in self._envelopes:
            self.missing.add(number)
            return {"value": None}
        if (number, index) not in self.loaded:
            body = self._envelopes[number].bodies[index]
            self.loaded[number, index] = visit_message(body, self.visitor(number)) if is_message else body
        return self.loaded[number, index]

    def visitor(self, home: int) -> Visitor:
        load = self.load
        return Visitor(
            lambda ref: load(ref, home, True), lambda ref: load(ref, home), lambda ref: load(ref, home)["value"]
        )


class Envelopes(dict[int, Envelope]):
    """The envelopes of a chain's commits up to number `last`. Each is parsed when it is first asked for."""

    def __init__(self, chain: list[Commit], last: int) -> None:
        self._chain, self._last = chain, last

    def __contains__(self, number: object) -> bool:
        return number in range(1, self._last + 1)

    def __missing__(self, number: int) -> Envelope:
        self[number] = parse(self._chain[number - 1].data)
        return self[number]


def unpack(commit: Commit, envelopes: Mapping[int, Envelope]) -> Unpacked:
    """The commit's records, whole. `envelopes` has the commit's own, and those of any that it refers to."""
    envelope, bodies = envelopes[commit.number], _Bodies(envelopes)
    visitor = bodies.visitor(commit.number)
    seq = envelope.seq - sum(map(is_event, envelope.records))
    records = []
    for stored in envelope.records:
        record = visit_record(stored, visitor)
        if is_event(record):
            seq += 1
            stamp = {
                "type": record["type"],
                "sessionId": commit.origin,
                "time": envelope.time,
                "runId": envelope.run_id,
            }
            record = stamp | {"seq": seq} | record
            if record["runId"] is None:
                del record["runId"]
        records.append(record)
    own = {index: body for (number, index), body in bodies.loaded.items() if number == commit.number}
    return Unpacked(records, bodies.missing, own, envelope, {number for number, _ in bodies.loaded})


def cut_after(commit: Commit, seq: int) -> Commit:
    """The commit without its records past event `seq`, for a fork whose point lies inside it."""
    if commit.seq == seq:
        return commit
    fields = msgspec.json.decode(commit.data)
    events = [index for index, record in enumerate(fields["records"]) if is_event(record)]
    records = fields["records"][: events[seq - commit.seq - 1] + 1]
    used = [-1]

    def note_use(ref: Any) -> Any:
        used.extend([ref] if isinstance(ref, int) else [])

    for record in records:
        visit_record(record, Visitor(note_use, note_use, note_use))
    # Bodies are in order of first use, and a message follows its parts.
    fields |= {"seq": seq, "records": records, "bodies": fields.get("bodies", [])[: max(used) + 1]}
    fields.pop("was", None)  # This is a new commit, with a hash of its own.
    if "salt" in fields:  # The same salt would let anyone guess what is redacted from the part that is left out.
        fields["salt"] = sha256(fields["salt"].encode()).hexdigest()[:32]
    return Commit(commit.number, commit.origin, encode(fields))


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
