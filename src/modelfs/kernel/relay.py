"""Carries messages between the kernel and pyfuse3, adding what pyfuse3 cannot say.

pyfuse3 gets one end of a socket pair for its device. The relay completes its replies to OPEN and
READDIRPLUS and takes the variant out of `st_ino`. Its threads answer READ themselves, so that bulk
bytes never pass through the event loop, and likewise OPEN and RELEASE of cached files.

The kernel hands over each request once, and its caller sleeps until the answer. So a request is
read straight into the journal and stays there until it is answered, by this daemon or the next.
"""

import errno
import logging
import os
import select
import socket
import threading
from typing import Protocol

import trio

from modelfs.errors import as_error
from modelfs.journal import Journal, Notes
from modelfs.kernel import wire
from modelfs.kernel.nodes import Stale, inode_number
from modelfs.kernel.wire import IN_HEADER, OPEN_OUT, OUT_HEADER, U64

log = logging.getLogger(__name__)

_THREADS = 8
_BUFFER = 1 << 17
_UNMOUNTED = (errno.ENODEV, errno.ECONNABORTED)
_EDITED = {wire.LOOKUP, wire.GETATTR, wire.READDIRPLUS, wire.OPEN}
_UNANSWERED = (wire.FORGET, wire.BATCH_FORGET)
# ENOSYS to the first of a kind stops the rest. Python's open() asks each file if it is a terminal.
_REFUSED = {wire.INTERRUPT: errno.ENOSYS, wire.OPENDIR: errno.ENOSYS, wire.IOCTL: errno.ENOTTY}
_NO_LENGTH, _PADDING = bytes(4), bytes(wire.READ_IN.size)

_Read = tuple[int, int, int, int, int, int]


class Hooks(Protocol):
    # Called from the relay's threads:
    def open(self, node: int, uid: int, gid: int, pid: int, flags: int) -> int | None: ...
    def release(self, handle: int) -> bool: ...
    def disconnected(self) -> None: ...
    def begin_listing(self, request: int, node: int, uid: int, gid: int, pid: int) -> None: ...
    def read(self, unique: int, node: int, pid: int, handle: int, at: int, size: int) -> None: ...

    # Called from either:
    def grant(self, handle: int, unique: int) -> tuple[int, int]: ...
    def release_later(self, handle: int) -> None: ...

    # Called from the event loop:
    def granted(self) -> dict[int, int]: ...
    def commit(self) -> None: ...
    def end_listing(self, request: int) -> bool: ...
    def has_variants(self) -> bool: ...


def _die() -> None:
    """A request that no thread answers would hang. The next daemon has another go at it."""
    log.exception("the relay failed")
    os._exit(1)


class Relay:
    def __init__(self, device: int, journal: Journal) -> None:
        self._device = device
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._opcodes: dict[int, int] = {wire.OUR_INIT: wire.INIT}
        self._inbox, self._reply = journal.inbox, memoryview(bytearray(_BUFFER))
        self._requests: Notes[int, bytes] = journal.notes("requests", bytes)
        self._backlog: list[bytes] = []
        self._listening = threading.Lock()
        self._replies = select.poll()
        self._replies.register(self._ours, select.POLLIN)

    def start(self, hooks: Hooks) -> str:
        """Returns the mount point to give pyfuse3, which takes the descriptor over."""
        self._hooks = hooks
        self._take_over()
        self._ours.send(wire.libfuse_init())
        for _ in range(_THREADS):
            threading.Thread(target=self._run, name="relay", daemon=True).start()
        return f"/dev/fd/{self._theirs.detach()}"

    def reply(self, unique: int, data: bytes | memoryview = b"", error: int = 0) -> None:
        self._write(unique, OUT_HEADER.pack(OUT_HEADER.size + len(data), -error, unique), data)

    def _take_over(self) -> None:
        """Queue what the last daemon left. It may have answered some, and then nobody waits."""
        length, opcode, unique, *_ = IN_HEADER.unpack_from(self._inbox)
        if length and opcode != wire.INTERRUPT:
            self._keep(unique, opcode, self._inbox[:length])
        granted = self._hooks.granted()
        for unique, request in reversed(self._requests.read().items()):
            if handle := granted.get(unique):
                self.reply(unique, OPEN_OUT.pack(handle, *self._hooks.grant(handle, unique)))
            else:
                self._backlog.append(request)
        self._inbox[:4] = _NO_LENGTH

    def _write(self, unique: int, *parts: bytes | memoryview) -> bool:
        """False if nobody waits for it."""
        try:
            os.writev(self._device, parts)
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_UNMOUNTED):  # ENOENT: the request was aborted
                log.error("the kernel refused a reply: %s", error.strerror)
            return False
        finally:
            self._requests.drop(unique)
        return True

    def _run(self) -> None:
        try:
            self._carry_requests()
        except trio.RunFinishedError:  # the next daemon takes it from here
            pass
        except OSError as error:
            if error.errno not in _UNMOUNTED:
                _die()
            self._hooks.disconnected()
        except Exception:
            _die()

    def _carry_requests(self) -> None:
        """One thread at a time listens, and so stays warm. It hands over only to serve a read."""
        while True:
            with self._listening:
                while not (read := self._take_request()):
                    pass
            try:
                self._hooks.read(*read)
            except Stale:  # the last daemon answered it, and the kernel has let go of the node
                self.reply(read[0], error=errno.ESTALE)

    def _take_request(self) -> _Read | None:
        """Deal with the next request, unless it is a read: then return that."""
        if self._backlog:
            request = self._backlog.pop()
            return self._handle(memoryview(bytearray(request + _PADDING)), len(request))
        try:
            length = os.readv(self._device, [self._inbox])
        except FileNotFoundError:  # it was withdrawn
            return None
        read = self._handle(self._inbox, length)
        self._inbox[:4] = _NO_LENGTH
        return read

    def _handle(self, request: memoryview, length: int) -> _Read | None:
        hooks = self._hooks
        _, opcode, unique, node, uid, gid, pid, _ = IN_HEADER.unpack_from(request)
        handle, offset, size = wire.READ_IN.unpack_from(request, IN_HEADER.size)
        (flags,) = wire.OPEN_IN.unpack_from(request, IN_HEADER.size)
        try:
            if opcode == wire.OPEN and (opened := hooks.open(node, uid, gid, pid, flags)):
                self._answer_open(unique, opened)
            elif opcode == wire.RELEASE and hooks.release(handle):
                self.reply(unique)
            elif opcode in _REFUSED:
                self.reply(unique, error=_REFUSED[opcode])
            elif opcode == wire.GETXATTR and not wire.asks_our_xattr(request[:length]):
                self.reply(unique, error=errno.ENODATA)
            elif opcode == wire.READDIRPLUS and offset == wire.PAST_THE_END:
                self.reply(unique, wire.END_OF_UNCACHED_FOLDER)
            else:
                self._keep(unique, opcode, request[:length])
                if opcode == wire.READ:
                    return unique, node, pid, handle, offset, size
                if opcode == wire.READDIRPLUS:
                    hooks.begin_listing(unique, node, uid, gid, pid)
                    U64.pack_into(request, IN_HEADER.size, unique)  # as the handle
                if opcode in _EDITED:
                    self._opcodes[unique] = opcode
                self._ours.send(request[:length])
        except Stale:
            self.reply(unique, error=errno.ESTALE)
        except trio.RunFinishedError, ConnectionError:
            self._keep(unique, opcode, request[:length])  # the next thread overwrites the inbox
            raise trio.RunFinishedError from None
        except Exception as error:
            self.reply(unique, error=as_error(error).errno)
        return None

    def _keep(self, unique: int, opcode: int, request: memoryview) -> None:
        if opcode not in _UNANSWERED:
            self._requests.put(unique, request.tobytes())

    def _answer_open(self, unique: int, handle: int) -> None:
        is_text = handle == wire.TEXT_HANDLE
        how = (wire.NOFLUSH | wire.KEEP_CACHE, 0) if is_text else self._hooks.grant(handle, unique)
        header = OUT_HEADER.pack(OUT_HEADER.size + OPEN_OUT.size, 0, unique)
        if not self._write(unique, header, OPEN_OUT.pack(handle, *how)) and not is_text:
            self._hooks.release_later(handle)

    async def carry_replies(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._ours)
            self.drain()

    def drain(self) -> None:
        """Pass on the replies that pyfuse3 has written. Every handler calls this as it ends.

        libfuse writes with the interpreter lock held, so a full socket would stop the daemon
        for good, as when hundreds of waiters are answered in one turn of the event loop.
        """
        self._hooks.commit()
        while self._replies.poll(0):
            reply = self._reply[: self._ours.recv_into(self._reply)]
            _, error, unique = OUT_HEADER.unpack_from(reply)
            opcode = self._opcodes.pop(unique, None)
            if opcode == wire.OPEN and not error:
                self._answer_open(unique, U64.unpack_from(reply, OUT_HEADER.size)[0])
            elif opcode == wire.READDIRPLUS:
                if self._hooks.end_listing(unique) or error or len(reply) > OUT_HEADER.size:
                    self._write(unique, _with_inode_numbers(opcode, reply))
                else:
                    self.reply(unique, wire.END_OF_UNCACHED_FOLDER)
            elif opcode != wire.INIT:
                if opcode and not error and self._hooks.has_variants():
                    _with_inode_numbers(opcode, reply)
                self._write(unique, reply)


def _with_inode_numbers(opcode: int, reply: memoryview) -> memoryview:
    for offset in wire.inode_offsets(opcode, reply):
        (node,) = U64.unpack_from(reply, offset)
        U64.pack_into(reply, offset, inode_number(node) or wire.NO_INODE)
    return reply
