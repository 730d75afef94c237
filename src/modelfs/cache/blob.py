"""One copy of a file's content on disk, whole or in part."""

from io import FileIO

from modelfs.digest import Digest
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

    __slots__ = (
        "charged",
        "claimed",
        "digest",
        "discarded",
        "have",
        "missing",
        "path",
        "published",
        "unsaved",
        "unwritten",
        "verified",
    )

    def __init__(self, digest: Digest, path: str, have: bytes | None = None) -> None:
        """`have` has one byte for each block of a partial file, and is None for a whole one."""
        self.digest = digest
        self.path = path
        self.have = bytearray(have or b"")  # blocks that readers may see
        self.claimed = bytearray(self.have)  # blocks that the budget has paid for
        self.missing = self.have.count(0)
        self.verified = self.published = have is None
        self.discarded = False
        self.charged = 0  # bytes that count against the limit
        self.unwritten = 0  # claimed bytes that the disk has yet to see
        self.unsaved = 0  # blocks that a crash would lose

    @property
    def present(self) -> int:
        """Bytes on disk, to within a block."""
        return max(0, self.digest.size - self.missing * BLOCK)

    @property
    def prefix(self) -> int:
        """Bytes on disk before the first hole."""
        return self.have.find(0) * BLOCK if self.missing else self.digest.size

    def length(self, block: int) -> int:
        return min(BLOCK, self.digest.size - block * BLOCK)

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

    def open(self, mode: str = "r") -> FileIO:
        """Share the object, never its number: it closes when its last user lets go."""
        return FileIO(self.path, mode)
