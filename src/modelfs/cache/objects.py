"""The stores' objects that the catalog has, by path, and what their folders were seen to hold."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from modelfs.cache.index import Index

T = TypeVar("T")
Path = tuple[str, ...]

_TABLE = "store_folders"  # made on first use


class ObjectIndex(Generic[T]):
    def __init__(self, index: Index) -> None:
        self._index = index
        self._versions: dict[Path, list[T]] = {}
        self._names: dict[Path, set[str]] = {}
        self._saved = {tuple(path.split("/")) for path in self._read(f"SELECT path FROM {_TABLE}")}

    def add(self, path: Path, version: T) -> None:
        self._versions.setdefault(path, []).append(version)
        for depth in range(len(path)):
            self._names.setdefault(path[:depth], set()).add(path[depth])

    def remove(self, path: Path, version: T) -> None:
        self._versions[path].remove(version)
        if not self._versions[path]:
            del self._versions[path]
        while path and path not in self._versions and path not in self._names:
            name, path = path[-1], path[:-1]
            self._names[path].remove(name)
            if not self._names[path]:
                del self._names[path]
                self.save_folder(path, None)

    def versions(self, path: Path) -> list[T]:
        """The latest to be added comes last."""
        return self._versions.get(path, [])

    def has_folder(self, path: Path) -> bool:
        return path in self._names

    def below(self, folder: Path) -> Iterator[T]:
        pending = [(*folder, name) for name in self._names.get(folder, ())]
        while pending:
            yield from self.versions(path := pending.pop())
            pending += ((*path, name) for name in self._names.get(path, ()))

    def save_folder(self, path: Path, content: bytes | None) -> None:
        """Keep this for as long as the folder has an object here."""
        write, key = self._index.write, "/".join(path)
        if content is not None:
            self._saved.add(path)
            write(f"CREATE TABLE IF NOT EXISTS {_TABLE} (path TEXT PRIMARY KEY, content BLOB)")
            write(f"INSERT OR REPLACE INTO {_TABLE} VALUES (?, ?)", key, content)
        elif path in self._saved:
            self._saved.remove(path)
            write(f"DELETE FROM {_TABLE} WHERE path = ?", key)

    def saved_folder(self, path: Path) -> bytes | None:
        query = f"SELECT content FROM {_TABLE} WHERE path = ?"
        found = self._read(query, "/".join(path)) if path in self._saved else []
        return bytes(found[0]) if found else None

    def _read(self, query: str, *values: str) -> list[Any]:
        exists = self._index.read("SELECT 1 FROM sqlite_master WHERE name = ?", _TABLE)
        return [value for (value,) in self._index.read(query, *values)] if exists else []
