"""Hands TLS connections to worker processes. To urllib3 each is still a socket."""

import itertools
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import weakref
from collections.abc import Buffer
from contextlib import suppress
from io import FileIO
from typing import Any

from modelfs import libc
from modelfs.origins import tls_worker
from modelfs.origins.tls_worker import ANSWER, ORDER, READ, SHARED, UNTRUSTED, WRITE, Trust

IDLE = 60  # seconds, after which a worker closes a connection
_SHARE = 2  # connections that each worker has before another is started
_ANSWER_WITHIN = 2  # seconds for a worker to take a connection


class _Socket(socket.socket):
    """The descriptor is the TCP connection's, for urllib3 to see whether it has been dropped."""

    def __init__(self, tcp: socket.socket, channel: socket.socket, shared: FileIO) -> None:
        timeout = tcp.gettimeout()
        super().__init__(fileno=tcp.detach())
        self._channel = channel
        self._shared = shared
        self.settimeout(timeout)

    def settimeout(self, value: float | None) -> None:
        self._channel.settimeout(value)

    def recv_into(self, buffer: Buffer, nbytes: int = 0, flags: int = 0) -> int:
        view = memoryview(buffer)[: nbytes or None]
        self._channel.send(ORDER.pack(READ, min(len(view), SHARED)))
        return os.preadv(self._shared.fileno(), [view[: self.answer()]], 0)

    def sendall(self, data: Buffer, flags: int = 0) -> None:
        view = memoryview(data).cast("B")
        while view:
            self._channel.send(
                ORDER.pack(WRITE, os.pwrite(self._shared.fileno(), view[:SHARED], 0))
            )
            if not (size := self.answer()):
                raise BrokenPipeError
            view = view[size:]

    def shutdown(self, how: int) -> None:
        self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        if self.fileno() < 0:  # else an answer is still being read, and closes it again
            self._channel.close()
            self._shared.close()

    def answer(self) -> int:
        if not (message := self._channel.recv(tls_worker.LONGEST_MESSAGE)):
            raise ConnectionError(0, "the TLS worker has let go of the connection")
        if (size := int(ANSWER.unpack_from(message)[0])) < 0:
            kind = ssl.SSLCertVerificationError if size == UNTRUSTED else ssl.SSLError
            raise kind(0, message[ANSWER.size :].decode())
        return size


class _Worker:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.control.settimeout(_ANSWER_WITHIN)
        self.channels = weakref.WeakSet[socket.socket]()
        command = [sys.executable, "-I", "-S", tls_worker.__file__, str(IDLE)]
        with theirs:
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
        threading.Thread(target=self.process.wait, name="tls worker", daemon=True).start()

    def load(self) -> int:
        return sum(channel.fileno() >= 0 for channel in self.channels)


class Pool:
    """Workers start as connections are made, and end by themselves when they have none."""

    def __init__(self) -> None:
        self.size = 0
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()
        self._generations = itertools.count()

    def adopt(self, context: ssl.SSLContext, trust: Trust) -> ssl.SSLContext:
        """`context` is made from `trust`. It does the work itself when no worker takes it."""
        own, generation = context.wrap_socket, next(self._generations)

        def wrap_socket(tcp: socket.socket, server_hostname: str, **options: Any) -> socket.socket:
            message = json.dumps([server_hostname, generation, trust]).encode()
            if not (self.size and (remote := self._hand_over(tcp, message))):
                return own(tcp, server_hostname=server_hostname, **options)
            try:
                remote.answer()  # to the handshake
            except OSError:
                remote.close()
                raise
            return remote

        context.wrap_socket = wrap_socket  # type: ignore[method-assign,assignment]
        return context

    def _hand_over(self, tcp: socket.socket, message: bytes) -> _Socket | None:
        channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        shared = FileIO(libc.memfd("modelfs-tls"), "r+")
        with suppress(OSError):
            with theirs, self._lock:
                shared.truncate(SHARED)
                worker = self._choose()
                worker.channels.add(channel)
                parts = theirs.fileno(), tcp.fileno(), shared.fileno()
                socket.send_fds(worker.control, [message], parts)
            channel.settimeout(_ANSWER_WITHIN)
            try:
                if channel.recv(ANSWER.size):
                    return _Socket(tcp, channel, shared)
            except TimeoutError:
                worker.process.kill()
        channel.close()
        shared.close()
        return None

    def _choose(self) -> _Worker:
        for worker in [worker for worker in self._workers if worker.process.returncode is not None]:
            self._workers.remove(worker)
            worker.control.close()
        if len(self._workers) < self.size and all(w.load() >= _SHARE for w in self._workers):
            self._workers.append(_Worker())
        return min(self._workers[: self.size], key=_Worker.load)


POOL = Pool()  # the processes are the daemon's, whichever origin they work for
