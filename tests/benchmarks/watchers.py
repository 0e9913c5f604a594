"""1,000 SSE watchers on 50 streaming sessions, and then one more that never reads."""

import asyncio
import resource
import socket
import statistics
import time
from contextlib import AsyncExitStack

import msgspec
import psutil

from tests.benchmarks.rig import model_process, rig
from tests.support.nats import free_port
from tests.support.waiting import until

SESSIONS, WATCHERS_EACH, RUNS = 50, 20, 3
TOKENS, SECONDS_APART = 100, 0.1
ENTRY_BYTES, ENTRIES = 250_000, 1_200
DROPPED = "Dropped a slow watcher"


class Watcher(asyncio.Protocol):
    """A bare reader, light enough for a thousand to share the machine with the service."""

    def __init__(self, session, after):
        self.session, self.after = session, after
        self.seqs, self.delays_s = [], []
        self.deltas = self.answers = self.wrong_answers = self.received_bytes = 0
        self.ended = False
        self._pending, self._text = b"", ""

    @classmethod
    async def open(cls, port, session, after=0):
        _, watcher = await asyncio.get_running_loop().create_connection(lambda: cls(session, after), "127.0.0.1", port)
        return watcher

    def connection_made(self, transport):
        self.transport = transport
        path = f"/v1/sessions/{self.session}/events"
        transport.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nLast-Event-ID: {self.after}\r\n\r\n".encode())
        self._raw, self._in_body = b"", False

    def connection_lost(self, _):
        self.ended = True

    def data_received(self, data):
        self.received_bytes += len(data)
        self._raw += data
        if not self._in_body:
            if b"\r\n\r\n" not in self._raw:
                return
            head, _, self._raw = self._raw.partition(b"\r\n\r\n")
            self._in_body, self.ended = True, not head.startswith(b"HTTP/1.1 200")
        while not self.ended and (line_end := self._raw.find(b"\r\n")) >= 0:
            size = int(self._raw[:line_end], 16)
            if len(self._raw) < line_end + size + 4:
                break
            self._pending += self._raw[line_end + 2 : line_end + 2 + size]
            self._raw, self.ended = self._raw[line_end + size + 4 :], size == 0
        *blocks, self._pending = self._pending.split(b"\n\n")
        for block in blocks:
            if text := block.partition(b"data: ")[2]:
                self._take(msgspec.json.decode(text))

    def _take(self, event):
        if "seq" in event:
            self.seqs.append(event["seq"])
        match event:
            case {"type": "message_start"}:
                self._text = ""
            case {"type": "message_update", "assistantMessageEvent": {"type": "text_delta", "delta": delta}}:
                self._text += delta
                self.deltas += 1
                self.delays_s.append(time.time() - float(delta.split()[0]))
            case {"type": "message_partial", "message": {"content": content}}:
                self._text = "".join(block["text"] for block in content)
            case {"type": "message_end", "message": {"role": "assistant", "content": content}}:
                self.answers += 1
                self.wrong_answers += self._text != content[0]["text"]

    def reached(self, seq):
        return self.ended or self.seqs[-1:] == [seq]


class Meter:
    def __init__(self, pid):
        self._process, self.peak_mb = psutil.Process(pid), 0

    def mb(self):
        now = self._process.memory_info().rss / 1e6
        self.peak_mb = max(self.peak_mb, now)
        return now

    def cpu_s(self):
        return sum(self._process.cpu_times()[:2])

    async def sample(self):
        while self.mb():
            await asyncio.sleep(0.1)


async def crowd(api, port, meter):
    sessions = [await api.create() for _ in range(SESSIONS)]
    idle_mb = meter.mb()
    watchers = [await Watcher.open(port, session) for session in sessions for _ in range(WATCHERS_EACH)]
    await until(lambda: all(watcher.reached(1) for watcher in watchers), timeout_s=120)

    async def converse(session):
        for _ in range(RUNS):
            await api.request(f"{session}.prompt", {"message": "Go on.", "wait": True}, timeout_s=300)
        return session, (await api.call(session, "get_state"))["seq"]

    started, cpu_before_s = time.monotonic(), meter.cpu_s()
    heads = dict(await asyncio.gather(*map(converse, sessions)))
    await until(lambda: all(watcher.reached(heads[watcher.session]) for watcher in watchers), timeout_s=120)
    seconds, cpu_s = time.monotonic() - started, meter.cpu_s() - cpu_before_s

    faulty = sum(watcher.seqs != list(range(1, heads[watcher.session] + 1)) for watcher in watchers)
    wrong = sum(watcher.wrong_answers for watcher in watchers)
    deltas = sum(watcher.deltas for watcher in watchers)
    cuts = statistics.quantiles([delay for watcher in watchers for delay in watcher.delays_s], n=100)
    print(f"{len(watchers):,} watchers on {SESSIONS} sessions, for {seconds:.0f} s")
    print(f"  logged events delivered: {sum(len(watcher.seqs) for watcher in watchers):,}")
    print(f"  watchers that missed or repeated one: {faulty}")
    print(f"  deltas delivered: {deltas:,} ({deltas / seconds:,.0f} a second)")
    print(f"  answers built from deltas: {sum(watcher.answers for watcher in watchers):,}, of which wrong: {wrong}")
    print(f"  from the model to a watcher: p50 {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms")
    print(f"  the service's CPU: {cpu_s:.1f} s, with the machine's load at {psutil.getloadavg()[0]:.1f}")
    print(f"  the service's memory: {idle_mb:.0f} MB before, at most {meter.peak_mb:.0f} MB")
    assert not faulty and not wrong
    return watchers


async def one_that_never_reads(api, port, meter, log):
    session = await api.create()
    reader, stuck = await Watcher.open(port, session), await Watcher.open(port, session)
    await until(lambda: reader.reached(1) and stuck.reached(1))
    stuck.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    stuck.transport.pause_reading()
    print(f"One more watcher that never reads, and one beside it that does\n  0 MB of events: {meter.mb():.0f} MB")
    dropped_at_mb = None
    for count in range(1, ENTRIES + 1):
        head = (await api.call(session, "append_entry", customType="fill", data="x" * ENTRY_BYTES))["seq"]
        sent_mb = count * ENTRY_BYTES / 1e6
        if dropped_at_mb is None and DROPPED in log.read_text():
            dropped_at_mb = sent_mb
        if count % (ENTRIES // 4) == 0:
            print(f"  {sent_mb:.0f} MB of events: {meter.mb():.0f} MB")
    await until(lambda: reader.reached(head), timeout_s=120)
    assert dropped_at_mb is not None and log.read_text().count(DROPPED) == 1
    assert reader.seqs == list(range(1, head + 1))
    print(f"  it was dropped after {dropped_at_mb:.0f} MB, and the other got all {head:,} events")

    stuck.transport.resume_reading()
    await until(lambda: stuck.ended)
    resumed = await Watcher.open(port, session, stuck.seqs[-1])
    await until(lambda: resumed.reached(head), timeout_s=120)
    assert stuck.seqs + resumed.seqs == reader.seqs
    print(f"  it resumed from event {stuck.seqs[-1]} with no gap or repeat; the peak was {meter.peak_mb:.0f} MB")
    return [reader, stuck, resumed]


async def main(_rounds):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4_096)), hard))  # The service inherits it.
    async with AsyncExitStack() as stack:
        model = stack.enter_context(
            model_process(str(TOKENS), str(SECONDS_APART), module="tests.benchmarks.slow_model")
        )
        port = free_port()
        system = await stack.enter_async_context(rig(model, fsync=False, flags=("--http", f"127.0.0.1:{port}")))
        api, service = system.api, system.service
        meter = Meter(service.process.pid)
        stack.callback(asyncio.create_task(meter.sample()).cancel)
        watchers = await crowd(api, port, meter)
        watchers += await one_that_never_reads(api, port, meter, service.log)
        for watcher in watchers:
            watcher.transport.close()
