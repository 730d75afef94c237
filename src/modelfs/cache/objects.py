"""The stores' objects that the catalog has, by path, and what their folders were seen to hold."""

from collections.abc import Iterator

from modelfs.cache.index import Index

Path = tuple[str, ...]


class ObjectIndex[T]:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._versions: dict[Path, list[T]] = {}
        self._names: dict[Path, set[str]] = {}
        self._saved = {
            tuple(path.split("/")) for (path,) in index.read("SELECT path FROM store_folders")
        }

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
            write("INSERT OR REPLACE INTO store_folders VALUES (?, ?)", key, content)
        elif path in self._saved:
            self._saved.remove(path)
            write("DELETE FROM store_folders WHERE path = ?", key)

    def saved_folder(self, path: Path) -> bytes | None:
        query = "SELECT content FROM store_folders WHERE path = ?"
        rows = self._index.read(query, "/".join(path)) if path in self._saved else []
        return bytes(rows[0][0]) if rows else None
