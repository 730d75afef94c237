"""One copy of a file's content on disk, whole or in part."""

import os
from functools import cached_property
from io import FileIO

from modelfs.digest import Digest
from modelfs.errors import Unavailable
from modelfs.units import MIB

BLOCK = MIB


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def blocks_of(offset: int, length: int) -> range:
    return range(offset // BLOCK, block_count(offset + length))


def disk_cost(size: int) -> int:
    """An upper bound on the space that a whole file takes, with its extents and index rows."""
    return -(-size // 4096) * 4096 + 4096 + (size >> 14)


class Blob:
    """A fetch that starts afresh gets a new Blob, so bytes of two attempts never mix.

    Only the trio thread changes a Blob; the relay's threads read `verified` and call `has`.
    """

    # A start makes one for each complete file, so those set no more than they must.
    have = claimed = bytearray()
    missing = 0
    verified = published = True
    discarded = False
    replaces_bad = False  # the kernel may still hold pages of a copy that failed a check
    unwritten = 0  # claimed bytes that the disk has yet to see
    unsaved = 0  # blocks that a crash would lose

    def __init__(self, digest: Digest, path: str, charged: int = 0) -> None:
        self.digest = digest
        self.path = path
        self.charged = charged  # bytes that count against the limit

    @classmethod
    def partial(cls, digest: Digest, path: str, have: bytes) -> Blob:
        """`have` has one byte for each block."""
        blob = cls(digest, path)
        blob.have = bytearray(have)  # blocks that readers may see
        blob.claimed = bytearray(have)  # blocks that the budget has paid for
        blob.missing = have.count(0)
        blob.verified = blob.published = False
        return blob

    @cached_property
    def size(self) -> int:
        return self.digest.size

    @property
    def arrived(self) -> bytearray:
        """A copy of `have` in which a hidden last block shows."""
        return bytearray(self.have if self.missing else b"\1" * len(self.have))

    @property
    def present(self) -> int:
        """Bytes on disk, to within a block."""
        return max(0, self.size - self.missing * BLOCK)

    @property
    def prefix(self) -> int:
        """Bytes on disk before the first hole."""
        return self.have.find(0) * BLOCK if self.missing else self.size

    def length(self, block: int) -> int:
        return min(BLOCK, self.size - block * BLOCK)

    def has(self, blocks: range) -> bool:
        if self.verified:
            return True
        return not self.discarded and self.have.find(0, blocks.start, blocks.stop) < 0

    def add(self, block: int) -> None:
        """The last block to arrive stays hidden until the digest matches."""
        self.missing -= 1
        self.unsaved += 1
        if self.missing:
            self.have[block] = 1

    def require_intact(self, file: FileIO) -> None:
        """Call before each write, which would fill a cut file up with zeros."""
        if file.seek(0, os.SEEK_END) != self.size:
            raise Unavailable("somebody cut a file in the cache short", "try again")

    def open(self, mode: str = "r") -> FileIO:
        """Share the object, never its number: it closes when its last user lets go."""
        return FileIO(self.path, mode)
