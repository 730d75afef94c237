"""The files of one revision: checked, numbered and immutable."""

import hashlib
import zlib
from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter

import msgspec

from modelfs.digest import Digest
from modelfs.errors import Corrupt

MAX_FILES = 250_000
MAX_ITEMS = (1 << 20) - 1  # files and folders; an item's number is part of its node id
MAX_PATH = 2048
MAX_NAME = 255
ROOT = 0

_PATH = attrgetter("path")


class Item(msgspec.Struct, frozen=True, gc=False):
    path: str
    size: int = 0
    digest: Digest | None = None  # None for a folder, and for a file whose hash is withheld


class Listing:
    """Items are numbered by path alone, so the same commit always gets the same numbers."""

    def __init__(self, files: Iterable[Item]) -> None:
        self.files = sorted(files, key=_PATH)
        self.items = [Item("")]
        self.children: dict[int, dict[str, int]] = {ROOT: {}}
        for file in self.files:
            self._add(file)
        self.size = sum(file.size for file in self.files)
        self.masked = any(file.digest is None for file in self.files)

    def _add(self, file: Item) -> None:
        parts = file.path.split("/")
        if not is_safe_path(file.path):
            raise Corrupt(f"{_fault(file.path)} {file.path[:200]!r}")
        folder, end = self.children[ROOT], 0
        for part in parts[:-1]:
            end += len(part) + 1
            if part not in folder:
                folder[part] = len(self.items)
                self.children[len(self.items)] = {}
                self.items.append(Item(file.path[: end - 1]))
            if folder[part] not in self.children:
                raise Corrupt(f"{part!r} as both a file and a folder")
            folder = self.children[folder[part]]
        if parts[-1] in folder:
            raise Corrupt(f"{file.path!r} twice")
        folder[parts[-1]] = len(self.items)
        self.items.append(file)
        if len(self.items) > MAX_ITEMS:
            raise Corrupt(f"over {MAX_ITEMS:,} files and folders")

    def is_folder(self, number: int) -> bool:
        return number in self.children

    def below(self, number: int) -> list[Item]:
        """The file, or every file in the folder and its folders."""
        item = self.items[number]
        if not self.is_folder(number):
            return [item]
        if number == ROOT:
            return self.files
        start, end = (bisect_left(self.files, item.path + mark, key=_PATH) for mark in "/0")
        return self.files[start:end]  # "0" is the character after "/"

    def find(self, parts: Iterable[str], start: int = ROOT) -> int | None:
        number = start
        for part in parts:
            if (child := self.children.get(number, {}).get(part)) is None:
                return None
            number = child
        return number

    def pack(self) -> bytes:
        return zlib.compress(self._encode(), 1)

    def fingerprint(self) -> str:
        """The same for the same files, on any host."""
        return hashlib.sha256(self._encode()).hexdigest()

    def _encode(self) -> bytes:
        rows = [(file.path, file.size, str(file.digest or "")) for file in self.files]
        return msgspec.msgpack.encode(rows)

    @classmethod
    def unpack(cls, packed: bytes) -> Listing:
        rows = msgspec.msgpack.decode(zlib.decompress(packed), type=list[tuple[str, int, str]])
        return cls(Item(path, size, Digest(key) if key else None) for path, size, key in rows)


def _fault(path: str) -> str:
    encoded = path.encode(errors="replace")
    if len(encoded) > MAX_PATH:
        return f"a path over {MAX_PATH:,} bytes,"
    if max(map(len, encoded.split(b"/"))) > MAX_NAME:
        return f"a name over {MAX_NAME} bytes in"
    return "the path"


def is_safe_path(path: str) -> bool:
    try:
        encoded = path.encode()
    except UnicodeEncodeError:
        return False
    return (
        len(encoded) <= MAX_PATH
        and b"\0" not in encoded
        and max(map(len, encoded.split(b"/"))) <= MAX_NAME
        and {"", ".", ".."}.isdisjoint(path.split("/"))
    )
