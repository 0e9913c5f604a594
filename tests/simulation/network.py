"""Core NATS in memory, behind connections that stand in for nats-py's. Messages are lost and delayed here."""

import asyncio
import contextvars
import zlib
from collections import Counter
from types import SimpleNamespace

from nats.aio.msg import Msg

from tests.simulation.jetstream import JetStream, Message, matcher

LATE_S = (0.05, 0.5, 2.0, 3.5, 8.0)
PINGS_GIVE_UP_S = 6


class Faults:
    """The chance of each fault at each opportunity, and how often each has struck."""

    def __init__(self, rng):
        self.rng, self.chances, self.counts = rng, {}, Counter()

    def strike(self, fault):
        if struck := fault in self.chances and self.rng.random() < self.chances[fault]:
            self.counts[fault] += 1
        return struck


class Network:
    def __init__(self, loop, faults, flavour, max_payload, trace=None):
        self.loop, self.faults, self.counts, self.rng = loop, faults, faults.counts, faults.rng
        self.max_payload, self._trace = max_payload, trace
        self.server = JetStream(self, flavour)
        self.subscriptions = {}
        self.troubles = []
        self.digest = self.restarts = 0
        self._outside = contextvars.Context()

    def note(self, line):
        if self._trace:
            self._trace(f"{self.loop.now:9.4f} {line}")

    def trouble(self, seconds):
        """Note a time in which messages may not get through."""
        self.troubles.append((self.loop.now, self.loop.now + seconds))

    def later(self, delay_s, callback, *args):
        """Whatever becomes of the calling process."""
        self.loop.call_at(self.loop.now + delay_s, callback, *args, context=self._outside)

    def carry(self, connection, direction, callback, *args):
        """Each direction of a connection keeps its order, but for a message that is late."""
        now = self.loop.now
        if not connection.is_connected or now < connection.silent_until:
            return
        if self.faults.strike(f"{direction} lost"):
            self.trouble(0)
            return
        if self.faults.strike(f"{direction} late"):
            arrives_at = now + self.rng.choice(LATE_S)
            self.trouble(arrives_at - now)
        else:
            arrives_at = max(connection.busy_until[direction], now + self.rng.random() * connection.latency_s)
            connection.busy_until[direction] = arrives_at
        self.loop.call_at(arrives_at, self._unless_restarted, self.restarts, callback, *args, context=self._outside)

    def _unless_restarted(self, restarts, callback, *args):
        """No message outlives the server that it was on its way to or from."""
        if restarts == self.restarts:
            callback(*args)

    def arrive(self, message, reply):
        subject, data = message.subject, message.data
        self.digest = zlib.crc32(data, zlib.crc32(f"{self.loop.now}{subject}".encode(), self.digest))
        if self._trace:
            self.note(f"{message.sender.name} > {subject} {reply} {message.headers or ''} {data[:600]}")
        stored = self.server.take(message, reply)
        if not self.route(subject, data, reply, message.headers or None) and not stored and reply:
            self.route(reply, b"", headers={"Status": "503"})

    def subscribers(self, subject):
        candidates = self.subscriptions.get(_branch(subject), ())
        return [one for one in candidates if one.connection.is_connected and one.matches(subject)]

    def route(self, subject, data, reply="", headers=None, shown_as=None):
        found = self.subscribers(subject)
        if group := [one for one in found if one.queue]:
            found = [one for one in found if not one.queue] + [self.rng.choice(group)]
        for one in found:
            if self._trace:
                self.note(f"{one.connection.process.name} < {shown_as or subject} {headers or ''} {data[:200]}")
            message = Msg(one.connection, shown_as or subject, reply, data, headers)
            self.carry(one.connection, "deliveries", one.inbox.put_nowait, message)
        return bool(found)


class Subscription:
    def __init__(self, connection, subject, queue, callback):
        self.connection, self.queue, self.matches = connection, queue, matcher(subject)
        self.inbox = asyncio.Queue()
        self._peers = connection.network.subscriptions.setdefault(_branch(subject), [])
        self._peers.append(self)
        self._task = asyncio.create_task(self._serve(callback))

    async def _serve(self, callback):
        while True:
            await callback(await self.inbox.get())

    async def unsubscribe(self):
        if self in self._peers:
            self._peers.remove(self)
            self._task.cancel()

    drain = unsubscribe


class Connection:
    """What the services use of `nats.aio.client.Client`. `around_write` is given each write, to send or not."""

    connected_server_version = SimpleNamespace(major=2, minor=12, patch=0)
    is_closed = False
    _disconnected_cb = None

    def __init__(self, network, process, around_write=None):
        self.network, self.process, self._around_write = network, process, around_write
        self.max_payload, self.latency_s = network.max_payload, network.rng.choice((0.0005, 0.003, 0.02))
        self.busy_until = {"sends": 0.0, "deliveries": 0.0}
        self.stats = {"reconnects": 0}
        self._nuid = SimpleNamespace(next=lambda: b"%x" % network.rng.getrandbits(48))
        self._cut, self.silent_until = False, 0.0
        self.options, self._pending = {}, []

    @property
    def _server_info(self):
        return {"jetstream": True, "cluster": "" if self.network.server.flavour == "single" else "simulated"}

    @property
    def is_connected(self):
        return not (self._cut or self.process.dead)

    def cut(self, seconds):
        def reconnect():
            self._cut = False
            self.stats["reconnects"] += 1

        if not self._cut:
            self._cut = True
            if self._disconnected_cb and not self.process.dead:
                self.process.spawn(self._disconnected_cb())
            self.network.trouble(seconds)
            self.network.later(seconds, reconnect)

    def partition(self, seconds):
        """Nothing gets through, and neither end is told. TCP delivers it late, unless the pings give up first."""
        now = self.network.loop.now
        self.network.trouble(seconds)
        if seconds <= PINGS_GIVE_UP_S:
            self.busy_until = {direction: max(at, now + seconds) for direction, at in self.busy_until.items()}
        else:
            self.silent_until = now + PINGS_GIVE_UP_S
            self.network.later(PINGS_GIVE_UP_S, self.cut, seconds - PINGS_GIVE_UP_S)

    def new_inbox(self):
        return f"_INBOX.{self._nuid.next().decode()}"

    async def subscribe(self, subject, queue="", cb=None):
        return Subscription(self, subject, queue, cb)

    async def flush(self, timeout=None):
        await asyncio.sleep(self.latency_s)

    async def publish(self, subject, payload=b"", reply="", headers=None):
        network, message = self.network, Message(subject, bytes(payload), dict(headers or {}), self.process)
        header_bytes = sum(len(name) + len(value) + 4 for name, value in message.headers.items())
        assert len(payload) + header_bytes <= self.max_payload, f"A message on {subject} passes max_payload."

        reconnects = self.stats["reconnects"]

        def send():
            # A process that froze just before it sent this still holds the socket that it had then.
            if reconnects == self.stats["reconnects"]:
                network.carry(self, "sends", network.arrive, message, reply)

        if self._around_write and network.server.is_write(subject):
            await self._around_write(self.process, message, send)
        else:
            send()


def _branch(subject):
    return tuple(subject.split(".", 2)[:2])
