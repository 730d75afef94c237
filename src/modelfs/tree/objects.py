"""The stores that the config has now, and their objects as files to fetch."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate

import trio

from modelfs import selection
from modelfs.cache import Cache
from modelfs.cache.catalog import Revision, object_key
from modelfs.config import Config
from modelfs.errors import BadInput
from modelfs.listing import MAX_FILES, Item, Listing
from modelfs.origins.protocol import Changed
from modelfs.origins.stores import ObjectInfo
from modelfs.store_settings import no_such_store
from modelfs.transfer.download import RemoteFile
from modelfs.tree import store_versions as versions
from modelfs.tree.place import LEASE, TreePath
from modelfs.tree.store_names import StoreNames
from modelfs.tree.store_versions import BUCKET


def overwritten() -> Changed:
    return Changed(
        "the checkpoint was overwritten while it was being loaded",
        "load it again once its other loads have ended, or after modelfs refresh",
    )


class Objects:
    def __init__(self, cache: Cache, config: Config, nursery: trio.Nursery) -> None:
        self._cache = cache
        self._config = config
        self._nursery = nursery
        self._stores: dict[str, StoreNames] = {}

    def store(self, name: str) -> StoreNames:
        if not (store := self._current(name)):
            raise no_such_store(name)
        return store

    def forget_misses(self) -> None:
        for store in self._stores.values():
            store.forget_misses()

    def remote(self, revision: Revision) -> RemoteFile:
        file = self._cache.catalog.listing(revision).items[versions.ITEM]
        assert file.digest
        source = partial(
            versions.ObjectSource, self._config, revision, partial(self._note_gone, revision)
        )
        return RemoteFile(revision.key, revision.path(file.path), file.digest, source)

    def kept(self, revision: Revision) -> None:
        """This and the next two take any revision."""
        if store := self._store_of(revision):
            store.memory.kept(revision.object_path)

    def opened(self, revision: Revision, pid: int) -> None:
        if store := self._store_of(revision):
            store.memory.opened(revision, pid)

    def is_superseded(self, revision: Revision, asked: float) -> bool:
        """Whether an open of that time came by a name that the kernel remembered too long.

        It would begin a load with a shard of the last checkpoint.
        """
        store = self._store_of(revision)
        return store is not None and store.memory.is_superseded(revision, asked - 2 * LEASE)

    def is_loading(self, revision: Revision) -> bool:
        store = self._store_of(revision)
        return store is not None and store.memory.has_load(revision.object_path[:-1])

    def require_current(self, revision: Revision) -> None:
        """Raise what a download has already found out."""
        store = self._store_of(revision)
        if store and (last := store.memory.last_seen(revision)) and last[1].gone:
            raise Changed

    async def renew(self, path: TreePath, pid: int) -> bool:
        """Learn what has taken the place of a version that is gone, unless others load it."""
        if store := self._current(path[1]):
            store.give_up(path, pid)
            if store.memory.has_load(path[:-1]):
                return False
            await store.ask(path)
        return True

    def siblings(self, revision: Revision) -> list[str]:
        """Each is an entry of its own, so no more than fit without evicting one another."""
        path, store = revision.object_path, self._store_of(revision)
        seen = store.memory.folder(path[:-1]).seen if store else {}
        shards = selection.siblings(path[-1], seen) if selection.format_of(path[-1]) else []
        sizes = {name: info.size for name in shards if (info := seen[name].info)}
        room = self._cache.budget.spare() // 2 if sizes else 0
        totals = accumulate(sizes.values())
        return [name for name, total in zip(sizes, totals, strict=True) if total <= room]

    def beside(self, revision: Revision, names: list[str]) -> Iterator[RemoteFile]:
        """These files of the object's folder, which are about to be fetched."""
        path, store = revision.object_path, self._store_of(revision)
        for name in names:
            seen = store.memory.folder(path[:-1]).seen.get(name) if store else None
            if name == path[-1]:
                yield self.remote(revision)
            elif store and seen and seen.info and not seen.gone:
                self._cache.catalog.keep(other := store.revision((*path[:-1], name), seen.info))
                yield self.remote(other)

    async def walk(self, path: TreePath) -> tuple[TreePath, dict[str, ObjectInfo]]:
        """The object at this path or all below it, by their paths from the folder given."""
        if len(path) < BUCKET:
            raise BadInput("this names no bucket", "write s3://BUCKET/KEY or its path in the mount")
        store = self.store(path[1])
        if info := (await store.find(path)).info:
            return path[:-1], {path[-1]: info}
        found, pending, count = dict[str, ObjectInfo](), [path], 0
        while pending:
            folder, cursor = pending.pop(), None
            while True:
                infos, cursor = await store.names(folder, cursor)
                for name, info in infos.items():
                    if info:
                        found["/".join((*folder[len(path) :], name))] = info
                    else:
                        pending.append((*folder, name))
                if (count := count + len(infos)) > MAX_FILES:
                    raise BadInput(f"this has over {MAX_FILES:,} keys", "name a part of it")
                if not cursor:
                    break
        return path, found

    async def snapshot(self, path: TreePath) -> Revision:
        """An object, or those below a prefix, as one model for an engine to be built from."""
        folder, infos = await self.walk(path)
        store, files = self.store(path[1]), []
        for name, info in sorted(infos.items()):
            file = versions.file_of(store.origin, (*folder, *name.split("/")), info)
            files.append(Item(name, file.size, file.digest))
        listing, place = Listing(files), (*path, "") if folder == path else path
        key = object_key(place, versions.fingerprint([file.digest for file in files]))
        return Revision(key, store.settings.private, 0, listing.size, packed=listing.pack())

    async def inputs(self, folder: TreePath, digests: Mapping[str, str]) -> list[Revision]:
        """The versions that a snapshot had. The store is not asked for those that are known."""
        found = []
        for name, digest in digests.items():
            path = (*folder, *name.split("/"))
            known = self._cache.catalog.objects.versions(path)
            if not (same := [it for it in known if self.remote(it).digest == digest]):
                store = self.store(path[1])
                info = (await store.find(path)).info
                same = [store.revision(path, info)] if info else []
            if not same or self.remote(same[0]).digest != digest:
                raise Changed(
                    f"{'/'.join(path)} has changed since this engine was added",
                    "run modelfs engine add for its new path",
                )
            found.append(same[0])
        return found

    def _current(self, name: str) -> StoreNames | None:
        """A reload that changes a store's settings makes it forget all that it was told."""
        settings, store = self._config.stores.get(name), self._stores.get(name)
        if not settings:
            self._stores.pop(name, None)
            return None
        if not store or store.settings != settings:
            store = StoreNames(settings, self._cache, self._config, self._nursery)
            self._stores[name] = store
            store.memory.resume_loads()
        return store

    def _store_of(self, revision: Revision) -> StoreNames | None:
        store = self._current(path[1]) if (path := revision.object_path) else None
        return store if store and store.memory.has(revision) else None

    def _note_gone(self, revision: Revision) -> None:
        """Called from a worker's thread. A load goes on as it began, until it needs this file."""
        store = self._stores.get(revision.object_path[1])
        if store and store.memory.has(revision) and (last := store.memory.last_seen(revision)):
            folder, seen = last
            seen.gone, folder.doubted = True, time.monotonic()
