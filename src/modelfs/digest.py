"""The identity of a file's content."""

import hashlib
import re
from typing import Literal, Protocol

import xxhash

from modelfs.errors import Corrupt

MAX_SIZE = 1 << 42

PATTERN = re.compile(
    r"(?:git-[0-9a-f]{40}|(?:git|sha256|built|object|xxh64)-[0-9a-f]{64})-\d{1,13}", re.ASCII
)
Kind = Literal["sha256", "git", "built", "object", "xxh64"]


class Hasher(Protocol):
    def update(self, data: memoryview, /) -> None: ...
    def hexdigest(self) -> str: ...


class Digest(str):
    """`<kind>-<hex>-<size>`, which is also the file's name in the cache.

    `sha256` is over the content. `git` is a git blob id, SHA-1 or SHA-256 by its length.
    `built` is half of an engine's hash, then the XXH3-128 of the content.
    `object` names a version of a store's key, and says nothing of the content.
    `xxh64` is 48 digits of such a name, then the XXH64 of the content.
    """

    __slots__ = ()

    @classmethod
    def of(cls, kind: Kind, hexdigest: str, size: int) -> Digest:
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

    @property
    def checks_content(self) -> bool:
        return not self.startswith("object-")

    def hasher(self) -> Hasher:
        """With `matches`, the one place that says how each kind is checked."""
        if self.startswith("built-"):
            return xxhash.xxh3_128()
        if self.startswith(("xxh64-", "object-")):
            return xxhash.xxh64()
        hasher = hashlib.sha1() if len(self.hex) == 40 else hashlib.sha256()
        if self.startswith("git-"):
            hasher.update(b"blob %d\0" % self.size)
        return hasher

    def matches(self, hasher: Hasher) -> bool:
        """Whether the content that this digest's hasher was fed is the right one."""
        return not self.checks_content or self.hex.endswith(hasher.hexdigest())
