"""Served reads: of incomplete files, and of all files where there is no passthrough."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO

import trio

from modelfs.errors import ModelfsError, as_error
from modelfs.kernel import wire
from modelfs.kernel.callers import Callers
from modelfs.kernel.handles import Handles
from modelfs.kernel.nodes import Nodes
from modelfs.kernel.opens import Handle
from modelfs.kernel.relay import Relay
from modelfs.scratch import scratch
from modelfs.tree.failures import Failures


class Reads:
    def __init__(
        self,
        relay: Relay,
        nodes: Nodes,
        handles: Handles,
        callers: Callers,
        failures: Failures,
        nursery: trio.Nursery,
    ) -> None:
        self.count = 0
        self._relay = relay
        self._nodes = nodes
        self._handles = handles
        self._callers = callers
        self._failures = failures
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._senders = ThreadPoolExecutor(4, "send")

    def serve(
        self, unique: int, node: int, pid: int, handle_id: int, offset: int, size: int
    ) -> None:
        """Called from the relay's threads, which never wait for the network."""
        if handle_id == wire.TEXT_HANDLE:
            text = self._nodes.text(node)
            return self._relay.reply(unique, text[offset : offset + size])
        self.count += 1
        if not (handle := self._handles.by_id.get(handle_id)):
            return self._relay.reply(unique, error=errno.EBADF)
        size = min(size, handle.size - offset)
        if size <= 0:
            return self._relay.reply(unique)
        try:
            if file := self._handles.ready(handle, offset, size):
                return self._send(unique, file, offset, size)
        except Exception as error:
            return self._token.run_sync_soon(self._fail, unique, handle, error)
        self._token.run_sync_soon(self._start, unique, pid, handle, offset, size)

    def _start(self, unique: int, pid: int, handle: Handle, offset: int, size: int) -> None:
        with suppress(RuntimeError):  # we are stopping: the unmount or the next daemon answers
            self._nursery.start_soon(self._wait, unique, pid, handle, offset, size)

    async def _wait(self, unique: int, pid: int, handle: Handle, offset: int, size: int) -> None:
        try:
            file = None
            # Under mmap, EINTR for a caller that goes on living would be a SIGBUS.
            with self._callers.watch(pid, only_if_dying=True):
                file = await self._handles.wait(handle, offset, size)
            if not file:
                return self._relay.reply(unique, error=errno.EINTR)
            self._senders.submit(self._send_late, unique, handle, file, offset, size)
        except Exception as error:
            self._fail(unique, handle, error)

    def _send_late(self, unique: int, handle: Handle, file: FileIO, offset: int, size: int) -> None:
        try:
            self._send(unique, file, offset, size)
        except Exception as error:
            self._token.run_sync_soon(self._fail, unique, handle, error)

    def _send(self, unique: int, file: FileIO, offset: int, size: int) -> None:
        data = scratch(size)
        if os.preadv(file.fileno(), [data], offset) != size:  # short would mean "end of file"
            raise ModelfsError("somebody cut the file in the cache short", "open it again")
        self._relay.reply(unique, data)

    def _fail(self, unique: int, handle: Handle, exception: Exception) -> None:
        if not handle.closed:
            error, path = as_error(exception), handle.reader.file.path
            self._failures.log(path, error, errno.EIO)
            self._failures.remember(path, error)
        self._relay.reply(unique, error=errno.EIO)
