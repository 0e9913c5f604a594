"""A TCP relay on loopback. Freezing its process partitions the two sides: nothing passes, and neither is told."""

import multiprocessing
import socket
import threading
from contextlib import suppress

HOST = "127.0.0.1"


def listen(port):
    return socket.create_server((HOST, port))


def serve(targets_by_listener):
    for listener, target in targets_by_listener.items():
        _in_thread(_accept, listener, target)
    multiprocessing.parent_process().join()


def _accept(listener, target):
    while True:
        _in_thread(_connect, listener.accept()[0], target)


def _connect(near, target):
    with suppress(OSError), near, socket.create_connection((HOST, target)) as far:
        for end in near, far:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = _in_thread(_pump, far, near)
        _pump(near, far)
        back.join()


def _pump(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
