"""What the paths under stores/ mean."""

import time

from modelfs.access import Access
from modelfs.cache.catalog import Revision
from modelfs.config import Config
from modelfs.errors import BadInput, Denied, NotFound
from modelfs.names import STORES
from modelfs.origins.protocol import Changed
from modelfs.origins.stores.protocol import is_name, no_such_key
from modelfs.transfer.reader import Reader
from modelfs.tree.branches import outlast_leases
from modelfs.tree.files import Files
from modelfs.tree.objects import Objects, overwritten
from modelfs.tree.place import Child, Page, Place, TreePath
from modelfs.tree.store_folder import Seen
from modelfs.tree.store_names import Cursor, StoreNames
from modelfs.tree.store_versions import BUCKET, ITEM


class Stores:
    """Names are leased to the kernel as briefly as branches are, so that `refresh` takes effect."""

    def __init__(self, objects: Objects, files: Files, access: Access, config: Config) -> None:
        self._objects = objects
        self._files = files
        self._access = access
        self._config = config

    def peek(self, path: TreePath) -> Place | None:
        store = self._store(path)
        try:
            return _place(store, path, store.known(path) if path[2:] else Seen(None))
        except Denied:  # what is cached may be served all the same
            return None

    async def lookup(self, path: TreePath, peeked: Place | None, pid: int) -> Place | None:
        store = self._store(path)
        return peeked or _place(store, path, await store.find_soon(path))

    async def settle(self, path: TreePath, trusted: bool) -> Place:
        store = self._store(path, trusted)
        place = _place(store, path, await store.find(path))
        assert place
        return place

    async def children(self, path: TreePath, trusted: bool, cursor: object) -> Page:
        if len(path) == 1:
            return Page.of(sorted(self._config.stores))
        store = self._store(path, trusted)
        if len(path) < BUCKET:
            buckets = await store.calls.ask("", lambda client: client.buckets())
            return Page([Child(name, True) for name in buckets])
        assert cursor is None or isinstance(cursor, Cursor)
        infos, following = await store.names(path, cursor)
        return Page([Child(name, info is None) for name, info in infos.items()], following)

    async def open(self, revision: Revision, item: int, pid: int) -> Reader | None:
        """A load fails, rather than go on with a shard of another checkpoint."""
        asked, loading = time.monotonic(), self._objects.is_loading(revision)
        if reader := self._files.open_cached(revision, item, pid):
            return reader
        if self._objects.is_superseded(revision, asked):
            return None
        try:
            self._objects.require_current(revision)
            reader = await self._files.open(revision, revision.object_path[-1], pid)
        except Changed:
            if await self._objects.renew(revision.object_path, pid) and not loading:
                return None
            await outlast_leases()
            raise overwritten() from None
        if self._objects.is_superseded(revision, asked):
            reader.close()
            return None
        return reader

    def is_private(self, path: TreePath) -> bool:
        store = self._config.stores.get(path[1]) if path[1:] and path[0] == STORES else None
        return store is not None and store.private

    def _store(self, path: TreePath, trusted: bool = True) -> StoreNames:
        try:
            store = self._objects.store(path[1])
        except BadInput as error:
            raise NotFound(error.cause, error.remedy) from None
        self._access.require_reader(trusted or not store.settings.private)
        if not is_name(path[-1]):
            raise no_such_key()
        return store


def _place(store: StoreNames, path: TreePath, seen: Seen | None) -> Place | None:
    if seen and seen.info:
        return Place(path, store.revision(path, seen.info), item=ITEM)
    return Place(path, private=store.settings.private) if seen else None
