"""Sending an answer over a shaped link, with the faults that hit it."""

import fcntl
import os
import socket
import ssl
import struct
import termios
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from tests.support.faults import Fault, Flip, Hang, Reset, Stall, Status, Trickle
from tests.support.link import Link
from tests.support.listener import Exchange
from tests.support.messages import Answer, Request


def deliver(
    exchange: Exchange,
    request: Request,
    answer: Answer,
    link: Link,
    faults: Sequence[Fault],
    count: Callable[[int], None],
) -> None:
    """Send `answer`, and tell `count` of the content bytes that go out."""
    for fault in faults:
        if isinstance(fault.action, Hang) and fault.claim(request, answer):
            _hold(exchange, fault)
        elif isinstance(fault.action, Status) and fault.claim(request, answer):
            answer = Answer.whole(fault.action.code, dict(fault.action.headers), fault.action.body)
            faults = ()
            break
    body_faults = [
        fault
        for fault in faults
        if not isinstance(fault.action, Hang | Status) and fault.claim(request, answer)
    ]
    if link.latency:
        time.sleep(link.latency)
    request.status = answer.status
    exchange.send_response(answer.status)
    for name, value in {"Content-Length": str(len(answer.span)), **answer.headers}.items():
        exchange.send_header(name, value)
    exchange.end_headers()
    if request.method != "HEAD":
        _send_body(exchange, answer, link, body_faults, count if answer.content else lambda _: None)


def _send_body(
    exchange: Exchange,
    answer: Answer,
    link: Link,
    faults: list[Fault],
    count: Callable[[int], None],
) -> None:
    with ExitStack() as stack:
        body = answer.body
        source = stack.enter_context(body.open("rb")).fileno() if isinstance(body, Path) else body
        position, clock = answer.span.start, time.monotonic()
        while position < answer.span.stop:
            limit = min(position + link.slice, answer.span.stop)
            end, flip = _apply(exchange, faults, answer.span.start, position, limit)
            clock = link.carry(end - position, clock)
            # Counted first, so that a client never holds bytes that the count lacks.
            count(end - position)
            try:
                _send(exchange.connection, source, position, end, flip)
            except OSError:
                count(position - end)
                raise
            position = end


def _apply(
    exchange: Exchange, faults: list[Fault], start: int, position: int, end: int
) -> tuple[int, bool]:
    """Act on the faults due at `position`. Give the slice's end, and whether to flip its start."""
    flip = False
    for fault in faults:
        match fault.action:
            case Trickle(interval) if not fault.cleared.wait(interval):
                end = position + 1
            case Flip(offset) if offset == position:
                flip = True
            case Flip(offset) if offset > position:
                end = min(end, offset)
            case Stall(after_bytes) | Reset(after_bytes) if start + after_bytes > position:
                end = min(end, start + after_bytes)
            case Stall(after_bytes) if start + after_bytes == position:
                _hold(exchange, fault)
            case Reset():
                _reset(exchange.connection)
    return end, flip


def _send(connection: socket.socket, source: bytes | int, start: int, end: int, flip: bool) -> None:
    if isinstance(source, int) and not flip and not isinstance(connection, ssl.SSLSocket):
        while start < end:
            sent = os.sendfile(connection.fileno(), source, start, end - start)
            if not sent:
                raise EOFError("a file shrank after it was committed")
            start += sent
        return
    if isinstance(source, int):
        data = memoryview(os.pread(source, end - start, start))
    else:
        data = memoryview(source)[start:end]
    connection.sendall(bytes([data[0] ^ 0xFF]) + data[1:] if flip else data)


def _hold(exchange: Exchange, fault: Fault) -> None:
    while not fault.cleared.wait(0.2):
        if exchange.down.is_set():
            raise ConnectionAbortedError


def _reset(connection: socket.socket) -> None:
    # A reset discards the send queue, so give the peer a moment to take what was sent.
    deadline = time.monotonic() + 1
    while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < deadline:
        time.sleep(0.002)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    raise ConnectionAbortedError
