"""A process that decrypts for the daemon, so that TLS takes none of its interpreter lock.

Python's ssl takes the lock back after each 16 KiB record. A worker gathers records in memory that
it shares with the daemon, which then handles MiBs at a time. It sees no file of the cache.

This runs as a script, on the standard library alone, to start quickly and stay small.
"""

import functools
import json
import mmap
import os
import select
import socket
import ssl
import struct
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

SHARED = 4 << 20  # bytes for each connection
ORDER = struct.Struct("<ci")  # READ or WRITE, and the most bytes
READ, WRITE = b"r", b"w"
ANSWER = struct.Struct("<i")  # bytes, or one of these and then the cause
FAILED, UNTRUSTED = -1, -2
LONGEST_MESSAGE = 1 << 16

_BULK = 1 << 17  # http.client asks for more than this only where it waits for all of it
_LINGER = 50  # milliseconds for the next record of a bulk read


class Trust(NamedTuple):
    """Whom to believe, and who we are."""

    bundle: str | None = None
    verify: bool = True
    certificate: str | None = None
    key: str | None = None

    def context(self) -> ssl.SSLContext:
        """An OSError's `filename` says which file is at fault."""
        context, file = ssl.create_default_context(), self.bundle
        # Many private authorities lack extensions that only this asks for; curl takes them too.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            if file:
                context.load_verify_locations(file)
            if file := self.certificate:
                context.load_cert_chain(file, self.key, password="")
        except OSError as error:
            error.filename = file
            raise
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


@functools.cache
def _context(trust: Trust, _generation: int) -> ssl.SSLContext:
    context = trust.context()
    context.set_alpn_protocols(["http/1.1"])  # as urllib3 does to the daemon's
    return context


class _Connection:
    def __init__(self, channel: socket.socket, tls: ssl.SSLSocket, memory: memoryview) -> None:
        self._channel = channel
        self._tls = tls
        self._memory = memory
        self._fault: OSError | None = None

    def serve(self) -> None:
        self._tls.setblocking(False)
        while True:
            try:
                self._tls.do_handshake()
                break
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                self._wait(want)
        self._channel.send(ANSWER.pack(0))
        while order := self._channel.recv(ORDER.size):
            kind, most = ORDER.unpack(order)
            self._channel.send(ANSWER.pack(self._read(most) if kind == READ else self._write(most)))

    def _read(self, most: int) -> int:
        if self._fault:
            raise self._fault
        done, read, memory = 0, self._tls.read, self._memory
        while True:
            try:
                size = read(most - done, memory[done:])
                done += size  # type: ignore[operator]
                if not size or done == most or most <= _BULK:
                    return done
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                if not self._wait(want, _LINGER if done else None):
                    return done
            except OSError as fault:
                if not done:
                    raise
                self._fault = fault  # ssl tells of it once, and then of an ordinary end
                return done

    def _write(self, size: int) -> int:
        """0 if the server takes no more. It may have said why, which can still be read."""
        done = 0
        while done < size:
            try:
                done += self._tls.write(self._memory[done:size])
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                self._wait(want)
            except ConnectionError, ssl.SSLEOFError:
                return 0
        return done

    def _wait(self, want: ssl.SSLError, milliseconds: int | None = None) -> bool:
        """The daemon keeps the time limits, and hangs up when one has passed."""
        poll = select.poll()
        poll.register(self._channel, 0)
        reading = isinstance(want, ssl.SSLWantReadError)
        poll.register(self._tls, select.POLLIN if reading else select.POLLOUT)
        events = dict(poll.poll(milliseconds))
        if self._channel.fileno() in events:
            raise ConnectionAbortedError
        return bool(events)


def _take(message: bytes, descriptors: list[int], idle: float) -> None:
    """The first answer says that the connection is ours. Without one, the daemon keeps it."""
    channel, tcp = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    with channel, tcp, open(descriptors[2], "rb") as shared, suppress(OSError):
        channel.settimeout(idle)
        host, generation, trust = json.loads(message)
        memory = memoryview(mmap.mmap(shared.fileno(), SHARED))
        context = _context(Trust(*trust), generation)
        with context.wrap_socket(tcp, do_handshake_on_connect=False, server_hostname=host) as tls:
            channel.send(ANSWER.pack(0))
            try:
                _Connection(channel, tls, memory).serve()
            except OSError as error:
                cause = error.strerror or type(error).__name__
                kind = UNTRUSTED if isinstance(error, ssl.SSLCertVerificationError) else FAILED
                channel.send(ANSWER.pack(kind) + cause.encode())
            finally:
                os.ftruncate(shared.fileno(), 0)  # a pool keeps an idle connection for good
                tls.shutdown(socket.SHUT_RDWR)  # which tells the daemon's pool that it is gone


def _main(idle: float) -> None:
    """Connections come on the standard input, and its end is the daemon's.

    One that is `idle` for so many seconds is closed. Soon after the last, the worker ends.
    """
    control, threads = socket.socket(fileno=0), list[threading.Thread]()
    control.settimeout(idle / 10)
    while True:
        threads = [thread for thread in threads if thread.is_alive()]
        try:
            message, descriptors, _, _ = socket.recv_fds(control, LONGEST_MESSAGE, 3)
        except TimeoutError:
            if threads:
                continue
            message = b""
        if not message:
            os._exit(0)
        threads.append(threading.Thread(target=_take, args=(message, descriptors, idle)))
        threads[-1].start()


if __name__ == "__main__":
    _main(float(sys.argv[1]))
