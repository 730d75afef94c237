"""The identity of a file's content."""

import hashlib
import re
from typing import Literal, Protocol

import xxhash

from modelfs.errors import Corrupt

MAX_SIZE = 1 << 42

PATTERN = re.compile(r"(?:git-[0-9a-f]{40}|(?:git|sha256|built)-[0-9a-f]{64})-\d{1,13}", re.ASCII)


class Hasher(Protocol):
    def update(self, data: memoryview, /) -> None: ...
    def hexdigest(self) -> str: ...


class Digest(str):
    """`<kind>-<hex>-<size>`, which is also the file's name in the cache.

    `sha256` is over the content. `git` is a git blob id, SHA-1 or SHA-256 by its length.
    `built` is half of an engine's hash, then the XXH3-128 of the content.
    """

    __slots__ = ()

    @classmethod
    def of(cls, kind: Literal["sha256", "git", "built"], hexdigest: str, size: int) -> "Digest":
        text = f"{kind}-{hexdigest}-{size}"
        if not PATTERN.fullmatch(text) or size > MAX_SIZE:
            raise Corrupt("an invalid hash or size")
        return cls(text)

    @property
    def size(self) -> int:
        return int(self.rpartition("-")[2])

    @property
    def kind(self) -> str:
        return self.partition("-")[0]

    @property
    def hex(self) -> str:
        return self.split("-")[1]

    def hasher(self) -> Hasher:
        """With `matches`, the one place that says how each kind is checked."""
        if self.startswith("built-"):
            return xxhash.xxh3_128()
        hasher = hashlib.sha1() if len(self.hex) == 40 else hashlib.sha256()
        if self.startswith("git-"):
            hasher.update(b"blob %d\0" % self.size)
        return hasher

    def matches(self, hasher: Hasher) -> bool:
        """Whether the content that this digest's hasher was fed is the right one."""
        return hasher.hexdigest() == (self.hex[32:] if self.startswith("built-") else self.hex)
