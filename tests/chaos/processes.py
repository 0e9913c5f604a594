"""The replicas and relays of a trial. They are forked from one process that has done their imports."""

import multiprocessing
import os
import signal
from contextlib import contextmanager

from tests.chaos import relay, service

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__])


class Forked:
    """A function in a process of its own, with its output in `log`. It can be killed, and started again."""

    def __init__(self, folder, name, function, *args):
        self.name, self.log = name, folder / f"{name}.log"
        self._call, self._process = (function, *args), None

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        self._process = _FORKS.Process(target=_with_output_in, args=(self.log, *self._call), daemon=True)
        self._process.start()
        return self

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.join()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Relay(Forked):
    """Forwards loopback ports to others. While it is frozen, the two sides are partitioned."""

    def __init__(self, folder, name, targets_by_port):
        self._listeners = {relay.listen(port): target for port, target in targets_by_port.items()}
        super().__init__(folder, f"relay-{name}", relay.serve, self._listeners)

    def __exit__(self, *_):
        self.kill()
        for listener in self._listeners:
            listener.close()


class Replica(Forked):
    def __init__(self, folder, name, settings, link):
        """`link` is the relay through which it reaches NATS, if it has one."""
        super().__init__(folder, name, service.main, settings)
        self.service, self.link, self._settings = settings.service, link, settings

    def start(self):
        self._settings.ready.unlink(missing_ok=True)
        return super().start()

    def block(self, seconds):
        self._settings.block.write_text(str(seconds))
        os.kill(self.pid, signal.SIGUSR1)

    def is_ready(self):
        if self._process.exitcode == service.COULD_NOT_START:
            self.start()  # As a supervisor would.
        elif self._process.exitcode is not None:
            raise AssertionError(f"{self.name} ended by itself:\n{self.log.read_text()[-1_500:]}")
        return self._settings.ready.exists()


@contextmanager
def frozen(*processes):
    for process in processes:
        os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            os.kill(process.pid, signal.SIGCONT)


def _with_output_in(log, function, *args):
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*args)
