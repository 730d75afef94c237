"""Reads whole files on every core, and gives way to the threads that serve readers."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import trio

from modelfs.digest import Digest
from modelfs.scratch import scratch

T = TypeVar("T")

WORKERS = 2 * len(os.sched_getaffinity(0)) + 2  # so that the cores stay busy while some wait


class Stopped(Exception):
    pass


class Work:
    """The reading of one file."""

    def __init__(self) -> None:
        self.done = 0  # bytes
        self._stopped = False

    async def run(self, function: Callable[[], T]) -> T:
        """When it is cancelled, the thread ends at its next chunk, and is not waited for."""
        future = _pool.submit(function)
        try:
            return await trio.to_thread.run_sync(
                future.result, abandon_on_cancel=True, limiter=_waiters
            )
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


def close(descriptor: int) -> None:
    """In a thread, since closing a file of somebody else's filesystem may wait for it."""
    _pool.submit(os.close, descriptor)


def _give_way() -> None:
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)


_pool = ThreadPoolExecutor(WORKERS, "hash", _give_way)
_waiters = trio.CapacityLimiter(4 * WORKERS)
