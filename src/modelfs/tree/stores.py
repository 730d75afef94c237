"""What the paths under stores/ mean."""

from modelfs.access import Access
from modelfs.config import Config
from modelfs.errors import BadInput, Denied, NotFound
from modelfs.origins.stores.protocol import is_name, no_such_key
from modelfs.tree.objects import Objects
from modelfs.tree.place import Child, Page, Place, TreePath
from modelfs.tree.store_folder import Seen
from modelfs.tree.store_names import BUCKET, Cursor, StoreNames
from modelfs.tree.store_versions import ITEM


class Stores:
    """Names are leased to the kernel as briefly as branches are, so that `refresh` takes effect."""

    def __init__(self, objects: Objects, access: Access, config: Config) -> None:
        self._objects = objects
        self._access = access
        self._config = config

    def peek(self, path: TreePath) -> Place | None:
        store = self._store(path)
        try:
            return _place(store, path, store.known(path) if path[2:] else Seen(None))
        except Denied:  # what is cached may be served all the same
            return None

    async def lookup(self, path: TreePath, pid: int) -> Place | None:
        store = self._store(path)
        return _place(store, path, await store.find_soon(path) if path[2:] else Seen(None))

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
