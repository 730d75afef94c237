"""Carries messages between the kernel and pyfuse3, adding what pyfuse3 cannot say.

pyfuse3 gets one end of a socket pair for its device. The relay completes its replies to OPEN and
OPENDIR and takes the variant out of `st_ino`. Its threads answer READ themselves, so that bulk
bytes never pass through the event loop, and likewise OPEN and RELEASE of cached files.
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
from modelfs.kernel import wire
from modelfs.kernel.nodes import Stale, inode_number
from modelfs.kernel.wire import IN_HEADER, OPEN_OUT, OUT_HEADER, U64

log = logging.getLogger(__name__)

_THREADS = 8
_BUFFER = 1 << 17
_UNMOUNTED = (errno.ENODEV, errno.ECONNABORTED)
_EDITED = {wire.LOOKUP, wire.GETATTR, wire.READDIRPLUS, wire.OPEN, wire.OPENDIR}
# ENOSYS to the first INTERRUPT stops the rest. Python's open() asks each file if it is a terminal.
_REFUSED = {wire.INTERRUPT: errno.ENOSYS, wire.IOCTL: errno.ENOTTY}


class Hooks(Protocol):
    # Called from the relay's threads:
    def open(
        self, node: int, uid: int, gid: int, pid: int, flags: int
    ) -> tuple[int, int, int] | None: ...
    def release(self, handle: int) -> bool: ...
    def disconnected(self) -> None: ...
    def read(self, unique: int, pid: int, handle: int, offset: int, size: int) -> None: ...

    # Called from the event loop:
    def open_reply(self, handle: int) -> tuple[int, int]: ...
    def opendir_flags(self, handle: int) -> int: ...
    def has_variants(self) -> bool: ...


class Relay:
    def __init__(self, device: int) -> None:
        self._device = device
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._opcodes: dict[int, int] = {wire.OUR_INIT: wire.INIT}
        self._request, self._reply = memoryview(bytearray(_BUFFER)), memoryview(bytearray(_BUFFER))
        self._listening = threading.Lock()
        self._replies = select.poll()
        self._replies.register(self._ours, select.POLLIN)

    def handshake(self, stack_depth: int) -> bool:
        """Answer the kernel's INIT, and say whether passthrough was agreed."""
        request = os.read(self._device, _BUFFER)
        agreed = wire.handshake(request, stack_depth)
        self.reply(IN_HEADER.unpack_from(request)[2], agreed.reply)
        return agreed.passthrough

    def start(self, hooks: Hooks) -> str:
        """Returns the mount point to give pyfuse3, which takes the descriptor over."""
        self._hooks = hooks
        self._ours.send(wire.libfuse_init())
        for _ in range(_THREADS):
            threading.Thread(target=self._run, name="relay", daemon=True).start()
        return f"/dev/fd/{self._theirs.detach()}"

    def reply(self, unique: int, data: bytes | memoryview = b"", error: int = 0) -> None:
        self._write(OUT_HEADER.pack(OUT_HEADER.size + len(data), -error, unique), data)

    def _write(self, *parts: bytes | memoryview) -> None:
        try:
            os.writev(self._device, parts)
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_UNMOUNTED):  # ENOENT: the request was aborted
                log.error("the kernel refused a reply: %s", error.strerror)

    def _run(self) -> None:
        try:
            self._carry_requests()
        except OSError as error:
            if error.errno not in _UNMOUNTED:
                log.exception("the relay failed")
        finally:
            self._hooks.disconnected()

    def _carry_requests(self) -> None:
        """One thread at a time listens, and so stays warm. It hands over only to serve a read."""
        while True:
            with self._listening:
                while not (read := self._take_request()):
                    pass
            self._hooks.read(*read)

    def _take_request(self) -> tuple[int, int, int, int, int] | None:
        """Deal with the kernel's next request, unless it is a read: then return that."""
        request, hooks = self._request, self._hooks
        try:
            length = os.readv(self._device, [request])
        except FileNotFoundError:  # it was withdrawn
            return None
        _, opcode, unique, node, uid, gid, pid, _ = IN_HEADER.unpack_from(request)
        handle, offset, size = wire.READ_IN.unpack_from(request, IN_HEADER.size)
        (flags,) = wire.OPEN_IN.unpack_from(request, IN_HEADER.size)
        try:
            if opcode == wire.READ:
                return unique, pid, handle, offset, size
            if opcode == wire.OPEN and (opened := hooks.open(node, uid, gid, pid, flags)):
                self.reply(unique, OPEN_OUT.pack(*opened))
            elif opcode == wire.RELEASE and hooks.release(handle):
                self.reply(unique)
            elif opcode in _REFUSED:
                self.reply(unique, error=_REFUSED[opcode])
            else:
                if opcode in _EDITED:
                    self._opcodes[unique] = opcode
                self._ours.send(request[:length])
        except Stale:
            self.reply(unique, error=errno.ESTALE)
        except Exception as error:
            self.reply(unique, error=as_error(error).errno)
        return None

    async def carry_replies(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._ours)
            self.drain()

    def drain(self) -> None:
        """Pass on the replies that pyfuse3 has written. Every handler calls this as it ends.

        libfuse writes with the interpreter lock held, so a full socket would stop the daemon
        for good, as when hundreds of waiters are answered in one turn of the event loop.
        """
        while self._replies.poll(0):
            reply = self._reply[: self._ours.recv_into(self._reply)]
            _, error, unique = OUT_HEADER.unpack_from(reply)
            if (opcode := self._opcodes.pop(unique, None)) and not error:
                self._edit(opcode, reply)
            if opcode != wire.INIT:
                self._write(reply)

    def _edit(self, opcode: int, reply: memoryview) -> None:
        if opcode in (wire.OPEN, wire.OPENDIR):
            (handle,) = U64.unpack_from(reply, OUT_HEADER.size)
            if opcode == wire.OPEN:
                flags, backing = self._hooks.open_reply(handle)
            else:
                flags, backing = self._hooks.opendir_flags(handle), 0
            OPEN_OUT.pack_into(reply, OUT_HEADER.size, handle, flags, backing)
        elif self._hooks.has_variants():
            for offset in wire.inode_offsets(opcode, reply):
                U64.pack_into(reply, offset, inode_number(U64.unpack_from(reply, offset)[0]))
