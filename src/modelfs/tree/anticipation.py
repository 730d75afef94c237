"""Fetches what the reader of a revision is likely to open next."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from modelfs import selection
from modelfs.cache.catalog import Revision
from modelfs.errors import as_error
from modelfs.recent import Recent
from modelfs.transfer.download import RemoteFile
from modelfs.transfer.reader import Reader
from modelfs.transfer.scheduler import MAX_BACKGROUND, Scheduler
from modelfs.tree.in_order import InOrder
from modelfs.tree.objects import Objects
from modelfs.tree.shard_sets import Load, ShardSet
from modelfs.units import MIB

log = logging.getLogger(__name__)

_ONE_LOAD = 30  # seconds between two opens
_INDEX = ".index.json"
_MODEST = 32 * MIB  # a shard of this size costs little more than its header does


class Anticipation:
    def __init__(
        self,
        scheduler: Scheduler,
        objects: Objects,
        remotes: Callable[[Revision, list[str]], list[RemoteFile]],
    ) -> None:
        self._scheduler = scheduler
        self._catalog = scheduler.cache.catalog
        self._objects = objects
        self._remotes = remotes
        self._token = trio.lowlevel.current_trio_token()
        self._loads = Recent[str, Load](64)
        self._in_order = InOrder(2 * scheduler.config.connections)

    def opening(self, revision: Revision, path: str, reader: Reader, pid: int) -> None:
        cold = not reader.is_verified()
        if cold and selection.split_shard(path):
            self._gather(revision, reader, pid)
        if revision.object_path:
            paths = self._object_shards(revision, path)
        elif (number := self._catalog.listing(revision).find(path.split("/"))) is not None:
            paths = self._ahead(revision, number, cold=cold)
        else:
            return
        self._fetch(revision, paths)

    def opened_cached(self, revision: Revision, number: int) -> None:
        """For the relay's threads. It keeps ahead of a reader who finds each file fetched."""
        if revision.object_path or revision.engine:
            return
        if paths := self._ahead(revision, number, cold=False):
            self._token.run_sync_soon(self._fetch, revision, paths)

    def siblings(self, revision: Revision, file: RemoteFile) -> list[RemoteFile]:
        """The other shards of the file's set."""
        if revision.object_path:
            return self._remotes(revision, self._objects.siblings(revision)[:MAX_BACKGROUND])
        path = file.path.removeprefix(f"{revision.path()}/")
        shards = self._load(revision).set_of(path, self._catalog.listing(revision))
        return self._remotes(revision, shards.after(path, MAX_BACKGROUND) if shards else [])

    def _gather(self, revision: Revision, reader: Reader, pid: int) -> None:
        """A scan of headers closes each shard, and a loader that maps them keeps them open."""
        if reader.file.digest.size <= _MODEST and self._load(revision).holds_many(reader, pid):
            with _guessing(revision):
                files = [reader.file, *self.siblings(revision, reader.file)]
                self._scheduler.anticipate(file for file in files if file.digest.size <= _MODEST)

    def _ahead(self, revision: Revision, number: int, *, cold: bool) -> list[str]:
        listing = self._catalog.listing(revision)
        path = listing.items[number].path
        if cold or self._loads.get(revision.path()):
            load = self._load(revision)
            if shards := load.set_of(path, listing):
                return self._open_shard(load, shards, path)
            load.indexed |= path.endswith(_INDEX)
        return [it.path for it in self._in_order.opened(revision.key, listing, number, cold=cold)]

    def _object_shards(self, revision: Revision, name: str) -> list[str]:
        if not selection.format_of(name.removesuffix(_INDEX)):
            return []  # a dataset's folder may have millions of files
        load = self._load(revision)
        load.indexed |= name.endswith(_INDEX)
        # A folder's names and the room for them change, so its set is not kept.
        shards = ShardSet([name, *self._objects.siblings(revision)], load.opened)
        return self._open_shard(load, shards, name)

    def _open_shard(self, load: Load, shards: ShardSet, path: str) -> list[str]:
        if path in load.opened:
            return []
        load.opened.add(path)
        return shards.opened(path, indexed=load.indexed)

    def _load(self, revision: Revision) -> Load:
        load = self._loads.get(revision.path()) or Load()
        self._loads.put(revision.path(), load, _ONE_LOAD)
        return load

    def _fetch(self, revision: Revision, paths: list[str]) -> None:
        with _guessing(revision):
            self._scheduler.anticipate(self._remotes(revision, paths), whole=False)


@contextmanager
def _guessing(revision: Revision) -> Iterator[None]:
    """No open fails for a guess."""
    try:
        yield
    except Exception as error:
        log.warning("%s: cannot fetch ahead: %s", revision.path(), as_error(error))
