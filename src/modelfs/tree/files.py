"""Opens the files of a revision."""

from functools import partial

import trio

from modelfs import selection
from modelfs.cache.catalog import Revision
from modelfs.errors import Denied
from modelfs.listing import Item
from modelfs.names import MODELS
from modelfs.origins.hub import Hub
from modelfs.origins.hub_answers import GATED
from modelfs.transfer.download import SMALL, RemoteFile
from modelfs.transfer.reader import Reader
from modelfs.transfer.scheduler import Scheduler
from modelfs.tree.resolver import Resolver


def full_path(revision: Revision, file: str = "") -> str:
    """The one spelling of a path that logs and messages use."""
    return f"{MODELS}/{revision.repo}/{revision.commit}/{file}".rstrip("/")


class Files:
    def __init__(self, hub: Hub, resolver: Resolver, scheduler: Scheduler) -> None:
        self._hub = hub
        self._resolver = resolver
        self._scheduler = scheduler
        self._cache = scheduler.cache

    async def remote(self, revision: Revision, path: str) -> RemoteFile:
        if self._item(revision, path).digest is None:
            await self._resolver.unmask(revision)
        if file := self._remote(revision, self._item(revision, path)):
            return file
        raise Denied(GATED.cause, GATED.remedy)

    def hold(self, revision: Revision, files: list[RemoteFile], pid: int) -> list[Reader]:
        """Readers for all of the files, or NoSpace."""
        for file in files:
            self._cache.store.intact(file.digest)
        self._cache.budget.admit(file.digest for file in files)
        self._cache.catalog.keep(revision)
        return [
            Reader(self._scheduler, file, pid, partial(self._siblings, revision, file))
            for file in files
        ]

    async def open(self, revision: Revision, path: str, pid: int) -> Reader:
        file = await self.remote(revision, path)
        [reader] = self.hold(revision, [file], pid)
        try:
            if file.digest.size <= SMALL and not reader.blob:
                self._anticipate_small_shards(revision, file)
            await reader.open()
        except BaseException:
            reader.close()
            raise
        return reader

    async def probe(self, file: RemoteFile) -> None:
        """Ask the origin whether it would serve the file now."""
        await trio.to_thread.run_sync(file.source().locate, abandon_on_cancel=True)

    def _anticipate_small_shards(self, revision: Revision, file: RemoteFile) -> None:
        """Small files arrive whole, so no read tells a load from a look. A second open does."""
        if file.digest not in self._scheduler.downloads:
            siblings = self._siblings(revision, file)
            opened = self._cache.entries.by_key[revision.key].files
            if any(other.digest in opened for other in siblings if other.digest != file.digest):
                self._scheduler.anticipate(s for s in siblings if s.digest.size <= SMALL)

    def _siblings(self, revision: Revision, file: RemoteFile) -> list[RemoteFile]:
        path = file.path.removeprefix(f"{full_path(revision)}/")
        paths = (item.path for item in self._cache.catalog.listing(revision).files)
        items = (self._item(revision, other) for other in selection.siblings(path, paths))
        return [remote for item in items if (remote := self._remote(revision, item))]

    def _item(self, revision: Revision, path: str) -> Item:
        listing = self._cache.catalog.listing(revision)
        number = listing.find(path.split("/"))
        return Item(path) if number is None else listing.items[number]

    def _remote(self, revision: Revision, item: Item) -> RemoteFile | None:
        if item.digest is None:
            return None
        source = partial(
            self._hub.files.source, revision.repo, revision.commit, item.path, item.size
        )
        return RemoteFile(revision.key, full_path(revision, item.path), item.digest, source)
