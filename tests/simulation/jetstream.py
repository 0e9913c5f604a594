"""JetStream in memory: the calls that the store makes, and the ways in which real servers differ.

`single` is one node. `staging` is a 2.10 cluster, which notes a message's id before it checks the message, and then
acknowledges that id with sequence 0. `proposing` is a cluster from 2.12, whose leader refuses a write because of
another that no reader can see yet, and which takes atomic batches. In both clusters a write may take seconds to be
replicated, and a leader that has been replaced may still answer reads. `test_jetstream.py` holds `single` against a
real server.
"""

import json
import math
import re
from base64 import b64encode
from copy import copy
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from msgspec.json import encode

FLAVOURS = ("single", "staging", "proposing")
EPOCH_S = 1_800_000_000
PAGE = 3
"""Of a listing. Short, so that paging is used."""

_ID, _LAST_ID = "Nats-Msg-Id", "Nats-Expected-Last-Msg-Id"
_LAST_SEQ, _SUBJECT_SEQ = "Nats-Expected-Last-Sequence", "Nats-Expected-Last-Subject-Sequence"
_BATCH_ID = "Nats-Batch-Id"


@lru_cache(1_000)
def matcher(pattern):
    if "*" not in pattern and ">" not in pattern:
        return pattern.__eq__
    return re.compile(re.escape(pattern).replace(r"\*", r"[^.]+").replace(">", ".+")).fullmatch


class Refusal(Exception):
    def reply(self):
        return {"error": {"err_code": self.args[0], "description": self.args[1]}}


class Message(NamedTuple):
    subject: str
    data: bytes
    headers: dict
    sender: object


class Stream:
    def __init__(self, config, now):
        self.name, self.config = config["name"], {"max_age": 0, "duplicate_window": 120 * 10**9} | config
        self.created = self.changed = self.leaderless_until = self.stalled_until = self.deposed_until = now
        self.deposed = None
        self.messages, self.by_subject, self.consumers = {}, {}, {}
        self.last_seq, self.last_id, self.ids, self.proposed = 0, "", {}, []
        self.batches = {}

    def copy(self):
        twin = copy(self)
        twin.messages, twin.ids, twin.proposed, twin.deposed = dict(self.messages), dict(self.ids), [], None
        twin.batches = {}
        twin.by_subject = {subject: list(seqs) for subject, seqs in self.by_subject.items()}
        return twin

    def add(self, message, now):
        if self.config.get("max_msgs_per_subject") == 1:
            self.remove(self.last_on(message.subject))
        self.last_seq, self.changed, self.last_id = self.last_seq + 1, now, message.headers.get(_ID, "")
        self.messages[self.last_seq] = message
        self.by_subject.setdefault(message.subject, []).append(self.last_seq)
        if self.last_id:
            self.ids[self.last_id] = self.last_seq, now

    def seen(self, message, now):
        """The sequence and the time of a recent message with the same id."""
        found = self.ids.get(message.headers.get(_ID))
        return found if found and now - found[1] < self.config["duplicate_window"] / 1e9 else None

    def remove(self, seq):
        if message := self.messages.pop(seq, None):
            self.by_subject[message.subject].remove(seq)
            if not self.by_subject[message.subject]:
                del self.by_subject[message.subject]
        return message

    def last_on(self, subject):
        return self.by_subject.get(subject, [0])[-1]

    def matching(self, pattern):
        matches = matcher(pattern)
        return sorted(seq for subject, seqs in self.by_subject.items() if matches(subject) for seq in seqs)

    def info(self):
        state = {"messages": len(self.messages), "last_seq": self.last_seq, "last_ts": _date(self.changed)}
        return {"config": self.config, "created": _date(self.created), "state": state}


class Consumer:
    """A work queue's. Any holder's verdict counts, even that of one whose lease has passed to another."""

    def __init__(self, server, stream, config):
        self._server, self._loop, self._stream, self._config = server, server.loop, stream, config
        self._leases, self.pulls, self._deliveries = {}, [], 0

    def info(self):
        waiting = sum(bool(left) for _, left in self.pulls)
        return {"num_waiting": waiting, "num_pending": self._pending(), "num_ack_pending": len(self._leased())}

    def pull(self, inbox, request):
        self.pulls.append(pull := [inbox, request["batch"]])
        self.deliver()
        if request.get("no_wait") and (pull[1] < request["batch"] or not request["expires"]):
            self._expire(pull, "408" if pull[1] < request["batch"] else "404")
        else:
            self._loop.call_later(request["expires"] / 1e9, self._expire, pull, "408")

    def verdict(self, seq, body):
        if seq not in self._leases:
            return
        if body == b"+WPI":
            self._lease(seq, self._config["ack_wait"], 0)
        elif body.startswith(b"-NAK"):
            self._lease(seq, json.loads(body[4:] or "{}").get("delay", 0), 0)
        else:
            del self._leases[seq]
            self._stream.remove(seq)

    def deliver(self):
        network, name = self._server.network, f"{self._stream.name}.{self._config['durable_name']}"
        for seq in self._stream.matching(self._config["filter_subject"]):
            self.pulls = [pull for pull in self.pulls if pull[1] and network.subscribers(pull[0])]
            if self.pulls and self._leases.get(seq, (0, 0))[0] <= self._loop.now:
                self.pulls.append(pull := self.pulls.pop(0))
                pull[1] -= 1
                self._lease(seq, self._config["ack_wait"], 1)
                self._deliveries += 1
                reply = f"$JS.ACK.{name}.{self._leases[seq][1]}.{seq}.{self._deliveries}.0.{self._pending()}"
                message = self._stream.messages[seq]
                network.route(pull[0], message.data, reply, shown_as=message.subject)

    def _leased(self):
        return self._leases.keys() & self._stream.messages.keys()

    def _pending(self):
        """A message that waits to be delivered again does not count."""
        return len(self._stream.matching(self._config["filter_subject"])) - len(self._leased())

    def _lease(self, seq, nanoseconds, deliveries):
        until = self._loop.now + nanoseconds / 1e9
        self._leases[seq] = until, self._leases.get(seq, (0, 0))[1] + deliveries
        self._loop.call_at(until, self.deliver)

    def _expire(self, pull, status):
        if pull[1] and any(one is pull for one in self.pulls):
            pull[1] = 0
            self._server.network.route(pull[0], b"", headers={"Status": status})


class JetStream:
    def __init__(self, network, flavour):
        self.network, self.loop, self.flavour = network, network.loop, flavour
        self.streams, self._by_subject = {}, {}
        self.full_until = 0.0
        self.on_stored = lambda stream, message: None

    def stream_of(self, subject):
        if stream := self._by_subject.get(subject):
            return stream
        prefix = ".".join(subject.split(".", 2)[:2])
        return self._by_subject.get(f"{prefix}.>") or self._by_subject.get(f"{prefix}.*.*")

    def is_write(self, subject):
        if subject.startswith("$JS."):
            return bool(re.match(r"\$JS\.API\.STREAM\.(CREATE|DELETE|PURGE|MSG\.DELETE)\.", subject))
        return bool(self.stream_of(subject))

    def back_up(self):
        return [stream.copy() for stream in self.streams.values()]

    def restore(self, backup):
        for stream in self.streams.values():
            for consumer in stream.consumers.values():
                consumer.pulls = []
        self.streams = {stream.name: stream for stream in backup}
        self._by_subject = {stream.config["subjects"][0]: stream for stream in backup}
        for stream in backup:
            stream.deposed_until = 0
            stream.consumers = {name: Consumer(self, stream, one._config) for name, one in stream.consumers.items()}

    def stall(self, stream, seconds):
        """The leader cannot reach its followers, so it takes writes and stores them only later."""
        if self.flavour != "single":
            stream.stalled_until = max(stream.stalled_until, self.loop.now + seconds)
            self.network.trouble(seconds)

    def depose(self, stream, seconds):
        """The leader is replaced and does not know it, so it answers some reads with what it has now."""
        if self.flavour != "single":
            stream.deposed, stream.deposed_until = stream.copy(), self.loop.now + seconds
            self.network.trouble(seconds)

    def take(self, message, reply):
        """False if nothing here answers on that subject."""
        subject = message.subject
        if subject.startswith("$JS.ACK."):
            _, _, stream, consumer, _, seq, *_ = subject.split(".")
            self.streams[stream].consumers[consumer].verdict(int(seq), message.data)
            if reply:
                self.network.route(reply, b"")
        elif subject.startswith("$JS.API.CONSUMER.MSG.NEXT."):
            stream, consumer = subject.split(".")[-2:]
            self.streams[stream].consumers[consumer].pull(reply, json.loads(message.data))
        elif subject.startswith("$JS.API."):
            self._answer(reply, self._api, subject.removeprefix("$JS.API."), json.loads(message.data or "{}"))
        elif (stream := self.stream_of(subject)) and stream.leaderless_until <= self.loop.now:
            at_once = self.flavour != "proposing" and not stream.proposed and stream.stalled_until <= self.loop.now
            write = self._stage if _BATCH_ID in message.headers else self.store if at_once else self._propose
            self._answer(reply, write, stream, message, reply)
        else:
            return False
        return True

    def store(self, stream, message, _reply=""):
        now, headers = self.loop.now, message.headers
        if seen := stream.seen(message, now):
            if not seen[0]:
                self.network.counts["acks with sequence 0"] += 1
            return {"seq": seen[0], "duplicate": True}
        if self.flavour == "staging" and _ID in headers:
            stream.ids[headers[_ID]] = 0, now
        if now < self.full_until:
            raise Refusal(10023, "insufficient resources")
        self.check(stream, message, stream.last_seq)
        if headers.get(_LAST_ID, stream.last_id) != stream.last_id:
            raise Refusal(10070, "wrong last msg ID")
        stream.add(message, now)
        self.on_stored(stream, message)
        for consumer in stream.consumers.values():
            consumer.deliver()
        return {"seq": stream.last_seq}

    def check(self, stream, message, last_seq):
        for header, actual in (_LAST_SEQ, last_seq), (_SUBJECT_SEQ, stream.last_on(message.subject)):
            if int(message.headers.get(header, actual)) != actual:
                self.network.counts["compare-and-sets refused"] += 1
                raise Refusal(10071, f"wrong last sequence: {actual}")

    def _stage(self, stream, message, reply):
        """Nothing of a batch is stored before its last message. A gap, or an id that was seen, abandons it all."""
        batch = [*stream.batches.pop(batch_id := message.headers[_BATCH_ID], ()), message]
        if int(message.headers["Nats-Batch-Sequence"]) != len(batch):
            raise Refusal(10176, "atomic publish batch is incomplete")
        if "Nats-Batch-Commit" not in message.headers:
            stream.batches[batch_id] = batch
            if reply:
                self.network.route(reply, b"")
            return
        for one in batch:
            if stream.seen(one, self.loop.now):
                raise Refusal(10201, "atomic publish batch contains duplicate message id")
            self._check_against_proposed(stream, one)
        self.network.counts["batches"] += 1
        for one in batch:
            self._propose(stream, one, reply if one is message else "")

    def _propose(self, stream, message, reply):
        if self.flavour == "proposing":
            self._check_against_proposed(stream, message)
        stream.proposed.append(message)
        self.loop.call_at(max(self.loop.now + 0.005, stream.stalled_until), self._answer, reply, self._apply, stream)

    def _check_against_proposed(self, stream, message):
        for other in stream.proposed:
            if _ID in message.headers and other.headers.get(_ID) == message.headers[_ID]:
                raise Refusal(10158, "duplicate message id is in process")
            if _SUBJECT_SEQ in message.headers and other.subject == message.subject:
                raise Refusal(10164, "wrong last sequence")
        self.check(stream, message, stream.last_seq + len(stream.proposed))

    def _apply(self, stream):
        message = stream.proposed.pop(0)
        return self.store(stream, message) if self.streams.get(stream.name) is stream else None

    def _answer(self, reply, call, *args):
        try:
            answer = call(*args)
        except Refusal as refusal:
            answer = refusal.reply()
        if reply and answer is not None:
            self.network.route(reply, encode(answer))

    def _api(self, call, body):
        if call == "INFO":
            return {"limits": {"max_storage": 2**40}}
        if call == "STREAM.LIST":
            matches = matcher(body["subject"])
            found = [one for _, one in sorted(self.streams.items()) if matches(one.config["subjects"][0])]
            return {"total": len(found), "streams": [one.info() for one in found[body["offset"] :][:PAGE]]}
        verb, _, name = call.rpartition(".")
        if verb.startswith("CONSUMER.") and verb != "CONSUMER.LIST":
            return self._consumer_api(*verb.rsplit(".", 1), name, body)
        if verb == "STREAM.CREATE" and 0 < body.get("max_age", 0) < 10**8:
            raise Refusal(10052, "max age needs to be >= 100ms")
        if verb == "STREAM.CREATE" and name not in self.streams:
            if self.flavour != "proposing":
                body.pop("allow_atomic", None)
            self.streams[name] = self._by_subject[body["subjects"][0]] = stream = Stream(body, self.loop.now)
            if self.flavour != "single" and self.network.faults.strike("new streams with no leader"):
                stream.leaderless_until += 0.3
            return stream.info()
        return self._stream_api(verb, self._stream(name), body)

    def _stream(self, name):
        if not (stream := self.streams.get(name)):
            raise Refusal(10059, "stream not found")
        if self.loop.now < stream.leaderless_until:
            raise Refusal(10008, "JetStream system temporarily unavailable")
        return stream

    def _stream_api(self, verb, stream, body):
        match verb:
            case "STREAM.INFO" if "subjects_filter" in body:
                found, info = sorted(filter(matcher(body["subjects_filter"]), stream.by_subject)), stream.info()
                info["state"]["subjects"] = dict.fromkeys(found[body["offset"] :][:PAGE], 1)
                return info | {"total": len(found)}
            case "STREAM.INFO" | "STREAM.CREATE":
                return stream.info()
            case "STREAM.UPDATE":
                stream.config = body
            case "STREAM.DELETE":
                del self.streams[stream.name], self._by_subject[stream.config["subjects"][0]]
            case "STREAM.PURGE":
                for seq in stream.matching(body["filter"]):
                    if seq < body.get("seq", math.inf):
                        stream.remove(seq)
            case "CONSUMER.LIST":
                infos = [{"config": one._config} for one in stream.consumers.values()]
                return {"total": len(infos), "consumers": infos[body["offset"] :]}
            case "STREAM.MSG.DELETE":
                if not stream.remove(body["seq"]):
                    raise Refusal(10057, "no message found")
            case "STREAM.MSG.GET" if self.loop.now < stream.deposed_until and self.network.rng.random() < 0.5:
                self.network.counts["reads answered by a deposed leader"] += 1
                return _get(stream.deposed, body)
            case "STREAM.MSG.GET":
                return _get(stream, body)
            case _:
                raise NotImplementedError(f"The simulated server has no {verb}.")
        return {"success": True}

    def _consumer_api(self, verb, stream_name, name, body):
        stream = self._stream(stream_name)
        if verb.endswith("CREATE") and name not in stream.consumers:
            stream.consumers[name] = Consumer(self, stream, body["config"])
        if name not in stream.consumers:
            raise Refusal(10014, "consumer not found")
        return stream.consumers[name].info()


def _get(stream, query):
    seq = query.get("seq")
    if "last_by_subj" in query:
        seq = stream.last_on(query["last_by_subj"])
    elif "next_by_subj" in query:
        seq = next((one for one in stream.matching(query["next_by_subj"]) if one >= seq), 0)
    if not (message := stream.messages.get(seq)):
        raise Refusal(10037, "no message found")
    found = {"seq": seq, "subject": message.subject, "data": message.data}
    if message.headers:
        lines = "".join(f"{name}: {value}\r\n" for name, value in message.headers.items())
        found["hdrs"] = b64encode(f"NATS/1.0\r\n{lines}\r\n".encode()).decode()
    return {"message": found}


def _date(now):
    return datetime.fromtimestamp(EPOCH_S + now, UTC)
