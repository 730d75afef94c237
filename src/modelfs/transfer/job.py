"""One request, run in a worker thread: copies a run of blocks from a source into a blob."""

import os
import time
from collections.abc import Callable
from io import FileIO

import trio

from modelfs.cache.blob import BLOCK, Blob, block_count
from modelfs.errors import Unavailable
from modelfs.origins.protocol import Source, Stream
from modelfs.scratch import LARGEST, scratch
from modelfs.transfer.throttle import Throttle
from modelfs.units import KIB

# A read returns only when it is full, so it is sized to the link: long enough to be cheap,
# short enough that a slow link shows progress and a trickle does not.
_SHORTEST_READ = 4 * KIB
_READ_SECONDS = 0.1
_READS_A_RANGE = 8  # so a read exceeds a block only in the long ranges of a fast link


def stalled() -> Unavailable:
    return Unavailable("the origin has stopped sending", "check the network, and try again")


class Job:
    """With no blocks, it only locates the file or, as a `sample`, asks for its first byte."""

    def __init__(
        self,
        source: Source,
        blob: Blob,
        file: FileIO,
        blocks: range,
        *,
        sample: bool,
        pace: int = 0,
    ) -> None:
        """`pace` is that of an earlier job, if nothing has gone wrong since."""
        self.pace = pace or _SHORTEST_READ  # bytes a read
        self.sample = sample
        self.source = source
        self.blob = blob
        self.blocks = blocks
        self.written = 0  # blocks; the thread counts them
        self.landed = 0  # those of them that the event loop has taken in
        self.started = self.moved = time.monotonic()
        self.aborted = False
        self._scope = trio.CancelScope()
        self._file = file
        self._seek = source.seekable
        self._stream: Stream | None = None

    def abort(self) -> None:
        self.aborted = True
        if stream := self._stream:
            stream.abort()

    def cut_if_stalled(self, timeout: float) -> None:
        """A read that nothing can cut, as from a dead NFS server, is left behind in the end."""
        silence = time.monotonic() - self.moved
        if silence > 2 * timeout and self.aborted:
            self._scope.cancel()
        if silence > timeout:
            self.abort()

    async def run(
        self, throttle: Throttle, on_block: Callable[[int], None], threads: trio.CapacityLimiter
    ) -> None:
        with self._scope:
            return await trio.to_thread.run_sync(
                self._run, throttle, on_block, limiter=threads, abandon_on_cancel=True
            )
        raise stalled()

    def _run(self, throttle: Throttle, on_block: Callable[[int], None]) -> None:
        if self.sample:
            return self.source.release(self.source.open(0, 1, self._seek), healthy=True)
        if not self.blocks:
            return self.source.locate()
        start = self.blocks.start * BLOCK
        end = min(self.blocks.stop * BLOCK, self.blob.digest.size)
        self._stream = stream = self.source.open(start, end, self._seek)
        try:
            self._copy(stream, start, end, throttle, on_block)
        except Unavailable as error:
            raise stalled() if self.aborted else error from None
        finally:
            self._stream = None
            self.source.release(stream, healthy=stream.position == end and not self.aborted)

    def _copy(
        self,
        stream: Stream,
        start: int,
        end: int,
        throttle: Throttle,
        on_block: Callable[[int], None],
    ) -> None:
        longest = min(LARGEST, max(1, len(self.blocks) // _READS_A_RANGE) * BLOCK)
        buffer = scratch(longest)
        while (offset := stream.position) < end:
            size = min(self.pace, (start if offset < start else end) - offset, longest)
            if (past := (offset + size) % BLOCK) < size and offset + size < end:
                size -= past  # to end with a block
            began, delay = time.monotonic(), throttle.delay(size)
            self.moved = began + delay
            if delay:
                time.sleep(delay)
            data = buffer[: 0 if self.aborted else stream.readinto(buffer[:size])]
            if self.aborted:
                raise stalled()
            rate = len(data) / max(time.monotonic() - began, 1e-6)
            fitting = int(rate * _READ_SECONDS) & -4096
            self.pace = max(_SHORTEST_READ, min(16 * self.pace, LARGEST, fitting))
            if offset < start:  # a source that cannot seek is catching up
                continue
            self.blob.require_intact(self._file)
            written = 0
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], offset + written)
            whole = block_count(end) if stream.position == end else stream.position // BLOCK
            for block in range(self.blocks.start + self.written, whole):
                self.written += 1
                on_block(block)
