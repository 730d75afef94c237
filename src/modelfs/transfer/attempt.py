"""One try at filling a blob: which blocks are spoken for, and how far it is hashed."""

import os

import trio

from modelfs.cache.blob import BLOCK, Blob
from modelfs.errors import ModelfsError
from modelfs.scratch import scratch
from modelfs.units import KIB

_STEP = 32 * BLOCK
_INLINE = 64 * KIB  # just written, and quicker to hash than to hand to a thread
_hashing = trio.CapacityLimiter(os.process_cpu_count() or 1)


class Attempt:
    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.file = blob.open("r+")
        self.taken = blob.arrived  # blocks that are here or on their way
        self.free = self.taken.count(0)
        self.requested = 0
        self.hashed = 0 if blob.digest.checks_content else blob.digest.size
        self.hashing = False
        self.saving = False
        self._hasher = blob.digest.hasher()

    def take(self, blocks: range) -> None:
        self.taken[blocks.start : blocks.stop] = b"\1" * len(blocks)
        self.free -= len(blocks)
        self.requested += len(blocks)

    def give_back(self, blocks: range) -> None:
        self.taken[blocks.start : blocks.stop] = bytes(len(blocks))
        self.free += len(blocks)
        self.requested -= len(blocks)

    @property
    def is_behind(self) -> bool:
        """Whether the hash is worth a turn. Turns shorten towards the end, which is waited for."""
        waiting = self.blob.prefix - self.hashed
        return waiting > 0 and waiting >= min(_STEP, self.blob.missing * BLOCK)

    async def hash_more(self) -> None:
        """Hash the next stretch of what is on disk before the first hole."""
        end = min(self.blob.prefix, self.hashed + _STEP)
        if end - self.hashed <= _INLINE:
            return self._hash(end)
        await trio.to_thread.run_sync(self._hash, end, limiter=_hashing, abandon_on_cancel=True)

    def matches(self) -> bool:
        return self.blob.digest.matches(self._hasher)

    def _hash(self, end: int) -> None:
        buffer = scratch()
        while self.hashed < end:
            size = os.preadv(self.file.fileno(), [buffer[: end - self.hashed]], self.hashed)
            if not size:
                raise ModelfsError("somebody cut a file in the cache short", "try again")
            self._hasher.update(buffer[:size])
            self.hashed += size
