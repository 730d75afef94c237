"""What every store offers. These calls block, and run in worker threads."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from modelfs.errors import NotFound
from modelfs.listing import MAX_NAME
from modelfs.origins.protocol import Changed, Source

PAGE = 1000  # entries, at most


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    """The same from `stat` and from `page`."""

    size: int
    version: str  # opaque; other bytes under this key have another
    mtime: float = 0  # 0 if the store does not say
    xxh64: str | None = None  # of the content, as hex, if the store keeps it


@dataclass(frozen=True, slots=True)
class Entry:
    name: str  # always one that a file can have
    info: ObjectInfo | None  # None for a folder


@dataclass(frozen=True)
class Page:
    """It can be empty and not be the last. A name can come as a file and again as a folder."""

    entries: list[Entry]
    cursor: str | None  # for the next page; None after the last


class Store(Protocol):
    """A key or folder is names joined by `/`. One with an empty name, `.` or `..` is not found.

    Every call can raise NotFound, Denied or Unavailable.
    """

    def buckets(self) -> list[str]:
        """Empty if the store will not tell this client."""

    def has_bucket(self, bucket: str) -> bool: ...

    def stat(self, bucket: str, key: str) -> ObjectInfo: ...

    def is_prefix(self, bucket: str, folder: str) -> bool: ...

    def page(self, bucket: str, folder: str, cursor: str | None = None, most: int = PAGE) -> Page:
        """Some of what is directly in `folder`, which is empty for the bucket's top."""

    def source(self, bucket: str, key: str, info: ObjectInfo) -> Source:
        """It gives the bytes of this version, or raises Changed. Making it does not block."""

    def get(self, bucket: str, key: str, most: int) -> tuple[bytes, str]:
        """A small object and its version. Corrupt if it has over `most` bytes."""

    def put(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        """Stream a file, which is at its start. Nobody sees a part of it."""

    def swap(self, bucket: str, key: str, data: bytes, version: str | None) -> str | None:
        """Write if the key has this version, or is absent for None. The new version, if so."""

    def delete(self, bucket: str, key: str) -> None:
        """It is no error if the key is absent."""


def is_name(name: str) -> bool:
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        return False
    return 0 < size <= MAX_NAME and name not in (".", "..") and not {"/", "\0"} & set(name)


def names_of(bucket: str, key: str) -> list[str]:
    names = [bucket, *key.split("/")] if key else [bucket]
    if not all(map(is_name, names)):
        raise no_such_key()
    return names


def prefix_of(folder: str) -> str:
    return f"{folder}/" if folder else ""


def entries_in(folder: str, keys: Iterable[tuple[str, ObjectInfo | None]]) -> list[Entry]:
    """Those of a listing's whole keys that are directly in the folder and can be paths."""
    prefix = prefix_of(folder)
    named = (
        Entry(key[len(prefix) :] if info else key[len(prefix) :].removesuffix("/"), info)
        for key, info in keys
        if key.startswith(prefix)
    )
    return [entry for entry in named if is_name(entry.name)]


@contextmanager
def missing_is_changed() -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise Changed from None


def no_such_key() -> NotFound:
    return NotFound("the store has no such bucket or key", "list its folder to see what it has")
