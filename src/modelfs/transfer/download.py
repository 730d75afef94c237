"""One file being fetched: who waits for what, what to ask for next, and how it is going."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import trio

from modelfs.cache.blob import Blob, block_count
from modelfs.digest import Digest
from modelfs.errors import ModelfsError, Unavailable
from modelfs.origins.protocol import Source
from modelfs.origins.retry import Patience, back_off
from modelfs.transfer import plan
from modelfs.transfer.attempt import Attempt
from modelfs.transfer.job import Job, stalled
from modelfs.transfer.route import Route
from modelfs.units import MIB

SMALL = 4 * MIB  # up to this size a file is fetched by one request, and checked before it opens


@dataclass(frozen=True)
class RemoteFile:
    entry: str  # the cache entry that it belongs to
    path: str  # in the mount, for messages
    digest: Digest
    source: Callable[[], Source]


class Rank(IntEnum):
    WAITED = 0  # a reader is blocked on it
    OPEN = 1  # the rest of a file that is being read
    SIBLING = 2  # what a reader is likely to want next
    PREFETCH = 3


class Need(IntEnum):
    """What a waiter needs, where it is not a block."""

    ACCESS = -1
    WHOLE = -2
    SAVED = -3


class Download:
    def __init__(self, file: RemoteFile) -> None:
        self.file = file
        self.origin = file.source()
        self.route = Route()
        self.blocks = block_count(file.digest.size)
        self.located = file.digest.size <= SMALL  # one request does for those
        self.proven = False  # some of its content has arrived
        self.attempt: Attempt | None = None
        self.jobs: set[Job] = set()
        self.users = 0  # open files and prefetches
        self.background = False  # fill it even with no user
        self.header = False  # fetch its first block even with no user
        self.blocks_read: set[int] = set()
        self.last_read = 0
        self.loading = False  # its readers want more than a header
        self.pace = 0  # of the last job that ended well
        self.mismatches = 0
        self.error: ModelfsError | None = None  # since the last block arrived
        self.moved = time.monotonic()
        self.waiting = Counter[int]()  # by block or Need, in order of arrival
        self._events: dict[int, trio.Event] = {}
        self._failures = 0
        self._failed_at = 0.0
        self._retry_at = 0.0

    @property
    def source(self) -> Source:
        return self.route.copy or self.origin

    @property
    def blob(self) -> Blob | None:
        return self.attempt.blob if self.attempt else None

    @property
    def filling(self) -> bool:
        return self.background or Need.WHOLE in self.waiting or Need.SAVED in self.waiting

    @property
    def lacks_header(self) -> bool:
        return self.header and not (self.attempt and 0 not in self.attempt.taken[:1])

    @property
    def free(self) -> int:
        """Blocks that nobody has asked the origin for."""
        return self.attempt.free if self.attempt else self.blocks

    def rank(self) -> Rank | None:
        """How badly it needs another request, if one may start now."""
        if not self._may_start():
            return None
        if not self.jobs and (Need.ACCESS in self.waiting or Need.WHOLE in self.waiting):
            return Rank.WAITED
        if self._waited_block() is not None:
            return Rank.WAITED
        if Need.WHOLE in self.waiting or (self.loading and self.background and self.users):
            return Rank.OPEN
        if self._ahead_block() is not None:
            return Rank.OPEN
        if self.background:
            return Rank.SIBLING
        return Rank.PREFETCH if Need.SAVED in self.waiting else None

    def next_range(self, attempt: Attempt, size: int, *, busy: bool) -> range:
        """Call only when it has a rank. Filling goes from the start, for the hash to follow.

        Blocks ahead of a reader come soonest one to a connection, unless the link is `busy`.
        """
        first = attempt.taken.find(0)
        if not self.located:
            return range(0)
        if self.file.digest.size <= SMALL:
            return plan.around(attempt.taken, first, block_count(SMALL))
        if not self.source.seekable:
            return plan.around(attempt.taken, first, size if self.filling else 1)
        waited = self._waited_block()
        if self.filling:
            return plan.around(attempt.taken, first if waited is None else waited, size)
        if (block := self._ahead_block() if waited is None else waited) is None:
            return range(0)
        allowed = plan.look_ahead(len(self.blocks_read)) - attempt.requested
        return plan.onward(attempt.taken, block, allowed if busy and waited is None else 1)

    def _may_start(self) -> bool:
        if not self.free or time.monotonic() < self._retry_at or self.route.is_waiting():
            return False
        if any(not job.blocks or not self.source.seekable for job in self.jobs):
            return False
        # While it is failing, one request at a time finds out whether the origin is back.
        return not self.error or all(job.started < self._failed_at for job in self.jobs)

    def _waited_block(self) -> int | None:
        for block in self.waiting:
            if block >= 0 and not (self.attempt and self.attempt.taken[block]):
                return block
        return None

    def _ahead_block(self) -> int | None:
        attempt = self.attempt
        if self.lacks_header and not self.background:
            return 0
        if not (attempt and self.users and self.source.seekable) or self.filling:
            return None
        if attempt.requested >= plan.look_ahead(len(self.blocks_read)):
            return None
        block = attempt.taken.find(0, self.last_read)
        return None if block < 0 else block

    def progressed(self, *keys: int) -> None:
        self.moved = time.monotonic()
        if self._retry_at != math.inf:
            if not (isinstance(self.error, Unavailable) and self.error.retry_after):
                self._retry_at = 0
            self.error, self._failures = None, 0
        for key in keys:
            if (event := self._events.pop(key, None)) is not None:
                event.set()

    def failed(self, error: ModelfsError, final: bool = False) -> None:
        error.__traceback__ = error.__context__ = None  # their frames would keep a deleted file
        now = time.monotonic()
        if now >= self._retry_at:  # requests that fail together count once
            self._failures += 1
            self._retry_at = now + back_off(self._failures)
        if isinstance(error, Unavailable):
            self._retry_at = max(self._retry_at, now + error.retry_after)
        self.error, self._failed_at, self.pace = error, now, 0
        self._retry_at = math.inf if final else self._retry_at
        self.wake_all()

    def try_again(self) -> None:
        """A new user is not refused for what an earlier one was told."""
        if self.error and not isinstance(self.error, Unavailable):
            self.error, self._retry_at, self.mismatches = None, 0, 0

    def wake_all(self) -> None:
        events, self._events = self._events, {}
        for event in events.values():
            event.set()

    async def wait(self, key: int, patience: Patience, endure: type[ModelfsError]) -> None:
        """Wait for news of `key`. Raises an error that is not to be endured, or lasts too long."""
        if self.error and (self._retry_at == math.inf or not isinstance(self.error, endure)):
            raise self.error
        patience.progress(self.moved)
        if not self.error:
            # A slow link is no fault, and neither is a queue: both end by themselves.
            patience.progress(max((job.moved for job in self.jobs), default=time.monotonic()))
        if (left := patience.left(self.error)) <= 0:
            raise self.error or stalled()
        with trio.move_on_after(left):
            await self._events.setdefault(key, trio.Event()).wait()

    @contextmanager
    def needing(self, keys: range | list[Need]) -> Iterator[None]:
        self.waiting.update(keys)
        try:
            yield
        finally:
            for key in keys:
                self.waiting[key] -= 1
                if not self.waiting[key]:
                    del self.waiting[key]
