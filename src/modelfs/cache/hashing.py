"""Reads whole files on every core, in threads of its own, so that no reader queues behind it.

They keep their priority: one that was starved while it had the interpreter lock would stall all.
"""

import os
from collections.abc import Callable, Iterator

import trio

from modelfs.digest import Digest
from modelfs.scratch import scratch

WORKERS = 2 * (os.process_cpu_count() or 1) + 2  # so that the cores stay busy while some wait

_threads = trio.CapacityLimiter(WORKERS)


class Stopped(Exception):
    pass


class Work:
    """The reading of one file."""

    def __init__(self) -> None:
        self.done = 0  # bytes
        self._stopped = False

    async def run[T](self, function: Callable[[], T]) -> T:
        """When it is cancelled, the thread ends at its next chunk, and is not waited for."""
        try:
            return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=_threads)
        except trio.Cancelled:
            self._stopped = True
            raise

    def chunks(self, descriptor: int) -> Iterator[memoryview]:
        """Each is valid until the next."""
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NOREUSE)
        buffer, self.done = scratch(), 0
        while not self._stopped:
            if not (size := os.preadv(descriptor, [buffer], self.done)):
                return
            self.done += size
            yield buffer[:size]
        raise Stopped

    def matches(self, path: str, digest: Digest) -> bool:
        hasher = digest.hasher()
        with open(path, "rb", buffering=0) as file:
            for chunk in self.chunks(file.fileno()):
                hasher.update(chunk)
        return self.done == digest.size and digest.matches(hasher)
