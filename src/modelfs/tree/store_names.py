"""What the names in one store mean: asked for when due, and as last heard while it is away."""

import math
import re
import time
from contextlib import suppress
from typing import NamedTuple

import trio

from modelfs import selection
from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.config import Config
from modelfs.errors import Denied, ModelfsError, NotFound
from modelfs.flights import Flights
from modelfs.origins.stores import ObjectInfo
from modelfs.origins.stores.protocol import no_such_key
from modelfs.recent import Recent
from modelfs.store_settings import StoreSettings
from modelfs.tree import store_versions as versions
from modelfs.tree.place import TreePath
from modelfs.tree.store_calls import Calls, probe
from modelfs.tree.store_folder import REMEMBER_MISS, Seen, one_per_name
from modelfs.tree.store_memory import Memory
from modelfs.tree.store_versions import BUCKET

_SHORTEST_TTL = 0.1  # seconds; one open looks a name up more than once
_ASK_SINGLY = 300
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")


class Cursor(NamedTuple):
    token: str
    files: frozenset[str]  # of earlier pages, whose names may yet come as folders


class Names(NamedTuple):
    infos: dict[str, ObjectInfo | None]  # None for a folder
    cursor: Cursor | None = None


class StoreNames:
    """Paths start at the mount, and go at least as far as a bucket."""

    def __init__(
        self, settings: StoreSettings, cache: Cache, config: Config, nursery: trio.Nursery
    ) -> None:
        self.settings = settings
        self.origin = versions.origin_of(settings)
        self.calls = Calls(settings, config)
        self._ttl = max(settings.ttl, _SHORTEST_TTL)
        self.memory = Memory(self.origin, self._ttl, cache, config)
        self._catalog = cache.catalog
        self._index = cache.catalog.objects
        self._misses = Recent[TreePath, ModelfsError]()
        self._parents = Recent[TreePath, bool]()  # of names that the store has shown
        self._lookups = Flights[Seen](nursery)
        self._listings = Flights[Names](nursery)

    def revision(self, path: TreePath, info: ObjectInfo) -> Revision:
        private = self.settings.private
        return versions.revision_of(self._catalog, self.origin, private, path, info)

    def known(self, path: TreePath) -> Seen | None:
        """None if the store must be asked. Raises a recent miss."""
        folder = self.memory.folder(path[:-1])
        seen, loading = folder.seen.get(path[-1]), self.memory.is_loading(folder)
        if seen and (loading or folder.is_fresh(seen, self._ttl)):
            return seen
        if not seen and (
            folder.is_in_a_storm() or (loading and folder.whole and selection.format_of(path[-1]))
        ):
            raise no_such_key()
        if miss := self._misses.get(path):
            raise miss.with_traceback(None)
        return None

    async def find_soon(self, path: TreePath) -> Seen | None:
        """None if the store is slow, and has never told of this name."""
        return await self._find(path, patient=False)

    async def find(self, path: TreePath) -> Seen:
        seen = await self._find(path, patient=True)
        assert seen
        return seen

    async def ask(self, path: TreePath) -> Seen:
        """With nothing to stand in for the store's answer."""
        return await self._lookups.join(path, lambda: self._ask(path)).result()

    async def ask_names(self, path: TreePath) -> Names:
        return await self._listings.join(path, lambda: self._list(path, None)).result()

    async def names(self, path: TreePath, cursor: Cursor | None) -> Names:
        """A page of a folder. One that was listed whole is as it was while the store is away."""
        if cursor:
            return await self._list(path, cursor)
        folder = self.memory.folder(path)
        flight = self._listings.join(path, lambda: self._list(path, None))
        try:
            hurry = folder.whole and self._index.has_folder(path) and folder.is_checkpoint()
            if names := await (self.calls.briefly(flight) if hurry else flight.result()):
                return names
        except ModelfsError as error:
            if not (folder.whole and self._may_pass(error)):
                raise
        return Names({name: seen.info for name, seen in folder.seen.items()})

    def expire(self, path: TreePath) -> None:
        """Have this name, those beside it and all below it asked for again."""
        for folder in self.memory.around(path):
            folder.expire()
        self.forget_misses()

    def give_up(self, path: TreePath, pid: int) -> None:
        """As `expire`, for a caller that has found a version gone. Others' loads go on."""
        for folder in self.memory.around(path):
            if folder.load and self.memory.is_loading(folder):
                folder.load.fail(pid)
            else:
                folder.expire()
        self.forget_misses()

    def forget_misses(self) -> None:
        self._misses.clear()
        self.calls.faults.clear()

    async def _find(self, path: TreePath, patient: bool) -> Seen | None:
        try:
            if seen := self.known(path):
                return seen
            flight = self._lookups.join(path, lambda: self._ask(path))
            seen = await (flight.result() if patient else self.calls.briefly(flight))
            return seen or self._last_heard(path)
        except ModelfsError as error:
            if self._may_pass(error) and (seen := self._last_heard(path)):
                return seen
            raise

    def _may_pass(self, error: ModelfsError) -> bool:
        """Whether what is cached is served in spite of it. A login may just have expired."""
        if isinstance(error, Denied):
            return self.settings.private
        return not isinstance(error, NotFound)

    def _last_heard(self, path: TreePath) -> Seen | None:
        folder = self.memory.folder(path[:-1])
        if seen := folder.seen.get(path[-1]):
            return seen
        if folder.whole:
            # Loaders probe for files that a checkpoint may lack, and give up on any other error.
            if self._index.has_folder(path[:-1]) and folder.is_checkpoint():
                raise no_such_key()
            return None
        for revision in reversed(self._index.versions(path)):
            if self.memory.has(revision):
                return Seen(versions.info_of(revision))
        return Seen(None) if self._has_below(path) else None

    def _has_below(self, path: TreePath) -> bool:
        return any(map(self.memory.has, self._index.below(path)))

    def _may_be_folder(self, path: TreePath) -> bool:
        """For a name that the store will not explain. Many logins may see only one prefix."""
        if self._parents.get(path) or self._has_below(path):
            return True
        return self.settings.private and not _EXTENSION.search(path[-1])

    async def _ask(self, path: TreePath) -> Seen:
        try:
            seen = await self._from_a_listing(path) or await self._probe(path)
        except (NotFound, Denied) as error:
            self._misses.put(path, error, min(self._ttl, REMEMBER_MISS))
            if isinstance(error, NotFound):
                folder = self.memory.folder(path[:-1])
                folder.misses += 1
                folder.seen.pop(path[-1], None)
            raise
        for depth in () if seen.refusal else range(BUCKET, len(path)):
            self._parents.put(path[:depth], True, math.inf)
            self._misses.drop(path[:depth])
        return seen

    async def _from_a_listing(self, path: TreePath) -> Seen | None:
        """None if the name must be asked for by itself."""
        parent = path[:-1]
        if len(parent) < BUCKET or time.monotonic() < self.memory.folder(parent).singly_until:
            return None
        with suppress(Denied):
            names = await self.ask_names(parent)
            if not names.cursor:
                if path[-1] not in names.infos:
                    raise no_such_key()
                return Seen(names.infos[path[-1]])
        return None

    async def _probe(self, path: TreePath) -> Seen:
        asked, (bucket, key) = time.monotonic(), versions.bucket_and_key(path)
        seen = await self.calls.ask(bucket, lambda store: probe(store, bucket, key))
        folder = self.memory.folder(path[:-1])
        was_file = (earlier := folder.seen.get(path[-1])) and earlier.info
        if seen.refusal and (was_file or not self._may_be_folder(path)):
            raise seen.refusal
        seen.at = asked
        folder.note(path[-1], seen)
        return seen

    async def _list(self, path: TreePath, cursor: Cursor | None) -> Names:
        asked, (bucket, key) = time.monotonic(), versions.bucket_and_key(path)
        token, earlier = cursor or (None, frozenset[str]())
        try:
            page = await self.calls.ask(bucket, lambda store: store.page(bucket, key, token))
        except Denied:
            self.memory.folder(path).singly_until = asked + self._ttl
            raise
        folder, infos = self.memory.folder(path), one_per_name(page.entries)
        last = max(infos, default="")
        infos = {name: info for name, info in infos.items() if name not in earlier}
        whole = not cursor and not page.cursor
        folder.singly_until = -math.inf if whole else asked + _ASK_SINGLY
        if not self.memory.is_loading(folder):
            folder.learn(infos, asked, whole=whole)
        elif whole:
            folder.learn_beside_a_load(infos, asked)
            infos = {name: seen.info for name, seen in folder.seen.items()}
        self.memory.save(path, folder)
        self.memory.trim()
        if not page.cursor:
            return Names(infos)
        pending = frozenset(n for n in (*earlier, *infos) if not last or last.startswith(n))
        return Names(infos, Cursor(page.cursor, pending))
