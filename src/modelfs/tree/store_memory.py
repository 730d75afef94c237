"""The folders of one store as they were last heard of, and the loads that hold them still."""

import time
from collections import OrderedDict

from modelfs import selection
from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.config import Config
from modelfs.tree import store_versions as versions
from modelfs.tree.place import TreePath
from modelfs.tree.store_folder import Folder, Seen
from modelfs.tree.store_load import Load
from modelfs.tree.store_versions import BUCKET

_LOAD_GAP = 60  # seconds between a load's use of two files, at most
_MOST_NAMES = 20_000
_MOST_FOLDERS = 1000


class Memory:
    """It never asks the store."""

    def __init__(self, origin: str, ttl: float, cache: Cache, config: Config) -> None:
        self._origin = origin
        self._ttl = ttl
        self._cache = cache
        self._index = cache.catalog.objects
        self._config = config
        self._folders = OrderedDict[TreePath, Folder]()

    def folder(self, path: TreePath) -> Folder:
        if folder := self._folders.get(path):
            self._folders.move_to_end(path)
            return folder
        self.trim()
        folder = self._folders[path] = Folder.unpack(self._index.saved_folder(path), self._origin)
        return folder

    def is_loading(self, folder: Folder) -> bool:
        return folder.is_loading(self._cache.entries, self._load_gap())

    def has_load(self, path: TreePath) -> bool:
        return self.is_loading(self.folder(path))

    def opened(self, revision: Revision, pid: int) -> None:
        """An open of weights begins a load, under which their folder holds still."""
        path = revision.object_path
        folder = self.folder(path[:-1])
        load = folder.load if self.is_loading(folder) else None
        if not (load and revision.key in load.opened) and not folder.is_weights(path[-1]):
            return
        if not folder.whole and not load:
            folder.seen = {n: s for n, s in folder.seen.items() if folder.is_fresh(s, self._ttl)}
        folder.load = load or Load()
        folder.load.join(revision.key, pid)

    def resume_loads(self) -> None:
        """Those that began under other settings or another daemon show in the use of weights."""
        gap, catalog = self._load_gap(), self._cache.catalog
        since = time.time() - gap
        for entry in self._cache.entries.by_key.values():
            revision = catalog.revisions.get(entry.key)
            if not (revision and (entry.holds or entry.last_used > since)):
                continue
            path = revision.object_path
            if not (path and selection.format_of(path[-1]) and self.has(revision)):
                continue
            folder = self.folder(path[:-1])
            if self.last_seen(revision) and folder.is_weights(path[-1]):
                folder.load = folder.load or Load(unknown_until=time.monotonic() + gap)
                folder.load.opened[revision.key] = entry.last_used

    def has(self, revision: Revision) -> bool:
        return versions.is_from(revision, self._origin)

    def is_superseded(self, revision: Revision, since: float) -> bool:
        """Whether these are weights whose name has come to mean others since that time."""
        path = revision.object_path
        folder = self.folder(path[:-1])
        moved = folder.changed > since and path[-1] in folder.seen and not self.last_seen(revision)
        return moved and folder.is_weights(path[-1])

    def kept(self, path: TreePath) -> None:
        """Save the folders that lead to an object, so that they can be listed with no network."""
        for depth in range(BUCKET, len(path)):
            if folder := self._folders.get(path[:depth]):
                self.save(path[:depth], folder)

    def last_seen(self, revision: Revision) -> tuple[Folder, Seen] | None:
        """If its name still means this version. Any thread may ask."""
        path = revision.object_path
        folder = self._folders.get(path[:-1])
        seen = folder.seen.get(path[-1]) if folder else None
        if (
            folder
            and seen
            and seen.info
            and seen.info.version == versions.info_of(revision).version
        ):
            return folder, seen
        return None

    def around(self, path: TreePath) -> list[Folder]:
        places = self._folders.items()
        return [it for place, it in places if place == path[:-1] or place[: len(path)] == path]

    def _load_gap(self) -> float:
        return min(self._config.branch_hold, _LOAD_GAP)

    def save(self, path: TreePath, folder: Folder) -> None:
        if not folder.saved and self._index.has_folder(path):
            self._index.save_folder(path, folder.pack(self._origin))
            folder.saved = True

    def trim(self) -> None:
        """Forget the folders that were used longest ago."""
        folders = self._folders
        names = sum(len(folder.seen) for folder in folders.values())
        for path in list(folders)[:-1]:
            if names <= _MOST_NAMES and len(folders) < _MOST_FOLDERS:
                return
            if not self.is_loading(folders[path]):
                names -= len(folders.pop(path).seen)
