"""What really happened, noted as the server stores it, without asking the services. Only a restore undoes any."""

import json
from collections import defaultdict
from itertools import count, takewhile
from typing import NamedTuple

from turnstream.store.format.commits import Commit, parse, unpack
from turnstream.store.tables.segments import Segment


class Written(NamedTuple):
    data: bytes
    writer: object
    at: float


class Record(NamedTuple):
    fields: dict
    commit: Written

    @property
    def type(self):
        return self.fields["type"]

    @property
    def is_event(self):
        return not self.type.startswith("_")


class History:
    def __init__(self, loop):
        self._loop = loop
        self._streams = defaultdict(list)
        self._chunks = {}
        self._generations = defaultdict(dict)
        self._inherited = {}
        self._rewritten = {}  # By session, the commits that a redaction has replaced, by their numbers.
        self.feed = defaultdict(list)
        self.tombstones = set()
        self.appeared_at = {}  # A session exists from its first catalog entry, which may come long after its commit.

    @property
    def session_ids(self):
        return list(self._generations)

    def copy(self):
        """As it is now, to go back to at a restore."""
        twin = History(self._loop)
        twin._chunks, twin._inherited = dict(self._chunks), dict(self._inherited)
        twin._rewritten = dict(self._rewritten)
        twin.tombstones, twin.appeared_at = set(self.tombstones), dict(self.appeared_at)
        for name in ("_streams", "_generations", "feed"):
            getattr(twin, name).update({key: value.copy() for key, value in getattr(self, name).items()})
        return twin

    def stored(self, stream, message):
        _, kind, *tokens = message.subject.split(".")
        if kind == "blobs":
            self._chunks[tuple(tokens)] = message
        elif kind == "log":
            data, session_id = message.data, stream.name.split("_")[2]
            if name := message.headers.get("Ts-Blob"):
                data = self._blob(session_id, tokens[0], name)
            self._streams[tokens[0]].append(Written(data, message.sender, self._loop.now))
        elif kind == "events":
            self.feed[tokens[0]].append(message)
        elif kind == "catalog" and tokens[0] == "session" and "deleted" in json.loads(message.data):
            self.tombstones.add(tokens[1])
        elif kind == "catalog" and tokens[0] == "session" and (place := json.loads(message.data)).get("token"):
            session_id = tokens[1]
            if place["token"] not in self._generations[session_id] and "edition" in place:
                lines = enumerate(self._lines(session_id, place), 1)
                self._rewritten[session_id] = {number: line for number, line in lines if "was" in json.loads(line)}
            self._generations[session_id][place["token"]] = None
            if session_id not in self._inherited:
                self.appeared_at[session_id] = self._loop.now
                self._inherited[session_id] = self._lines(session_id, place)

    def own_commits(self, session_id):
        """Those of every stream that the catalog ever called live."""
        return [commit for token in self._generations[session_id] for commit in self._streams[token]]

    def commits(self, session_id):
        return [commit.data for commit in self._written(session_id)]

    def _written(self, session_id):
        commits = [Written(data, None, 0) for data in self._inherited[session_id]] + self.own_commits(session_id)
        rewritten = self._rewritten.get(session_id, {})
        return [one._replace(data=rewritten[n]) if n in rewritten else one for n, one in enumerate(commits, 1)]

    def _lines(self, session_id, place):
        blobs = [self._blob(session_id, "segment", Segment(*segment).name) for segment in place.get("segments", ())]
        return [line for blob in blobs for line in blob.split(b"\n")]

    def records(self, session_id):
        """Events and notes. Those that a fork or an import inherited have no writer."""
        commits = self._written(session_id)
        envelopes, origin, records = {}, "", []
        for number, commit in enumerate(commits, 1):
            envelopes[number] = parse(commit.data)
            origin = envelopes[number].session_id or origin
            records += [Record(one, commit) for one in unpack(Commit(number, origin, commit.data), envelopes).records]
        return records

    def file_pieces(self, session_id, blob):
        names = ((session_id, "file", blob, str(index)) for index in count())
        return [self._chunks[name].data for name in takewhile(self._chunks.__contains__, names)]

    def _blob(self, *name):
        chunks = int(self._chunks[*name, "0"].headers["Ts-Whole"].split()[0])
        return b"".join(self._chunks[*name, str(index)].data for index in range(chunks))
