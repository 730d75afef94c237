"""Opens the files of a revision."""

import time
from functools import partial

import trio

from modelfs.cache.catalog import Revision
from modelfs.digest import Digest
from modelfs.errors import Denied, ModelfsError
from modelfs.listing import Item
from modelfs.origins.hub import Hub
from modelfs.origins.hub_answers import GATED
from modelfs.shared.tier import Tier
from modelfs.telemetry import hooks
from modelfs.transfer.download import RemoteFile
from modelfs.transfer.reader import Reader
from modelfs.transfer.scheduler import Scheduler
from modelfs.tree.anticipation import Anticipation
from modelfs.tree.objects import Objects
from modelfs.tree.policy import Policy
from modelfs.tree.resolver import Resolver


class Files:
    def __init__(
        self,
        hub: Hub,
        resolver: Resolver,
        policy: Policy,
        objects: Objects,
        scheduler: Scheduler,
        tier: Tier,
    ) -> None:
        self._objects = objects
        self._policy = policy
        self._tier = tier
        self._hub = hub
        self._resolver = resolver
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._anticipation = Anticipation(scheduler, objects, self._remotes)

    async def remote(self, revision: Revision, path: str) -> RemoteFile:
        if self._item(revision, path).digest is None:
            await self._resolver.unmask(revision)
        if file := self._remote(revision, self._item(revision, path)):
            if revision.imported == "folder" and not self._cache.store.intact(file.digest):
                raise ModelfsError("this imported file is gone from the cache", "import it again")
            return file
        raise Denied(GATED.cause, GATED.remedy)

    def hold(self, revision: Revision, files: list[RemoteFile], pid: int) -> list[Reader]:
        """Readers for all of the files, or NoSpace."""
        self._policy.require(revision)
        for file in files:
            self._cache.store.intact(file.digest)
        entry = self._cache.entries.by_key.get(revision.key) if revision.engine else None
        self._cache.budget.admit(entry.files if entry else (file.digest for file in files))
        self._keep(revision)
        return [self._reader(revision, file, pid) for file in files]

    def open_cached(self, revision: Revision, item: int, pid: int) -> Reader | None:
        """A reader if the file is complete. It touches nothing of trio's."""
        file = self._remote(revision, self._cache.catalog.listing(revision).items[item])
        blob = self._cache.store.complete(file.digest if file else None)
        if not (file and blob):
            return None
        if revision.engine and revision.key not in self._cache.entries.by_key:
            return None
        if self._objects.is_superseded(revision, time.monotonic()):
            return None
        [reader] = self.hold(revision, [file], pid)
        if not blob.discarded:
            hooks.opened(file.entry, file.digest, pid, blob)
            self._objects.opened(revision, pid)
            self._anticipation.opened_cached(revision, item)
            return reader
        reader.close()
        return None

    def reopen(self, revision: Revision, item: int, pid: int) -> Reader | None:
        """A reader for a file that has stayed open over a restart, and so has its room."""
        if not (file := self._remote(revision, self._cache.catalog.listing(revision).items[item])):
            return None
        self._keep(revision)
        self._objects.opened(revision, pid)
        return self._reader(revision, file, pid)

    def resume(self) -> None:
        """Go on with what the last daemon was fetching in the background."""
        scheduler = self._scheduler
        for digest, (entry, path) in scheduler.background.read().items():
            if revision := self._cache.catalog.revisions.get(entry):
                paths = [path.removeprefix(f"{revision.path()}/")]
                scheduler.anticipate(self._remotes(revision, paths))
            if digest not in scheduler.downloads:
                scheduler.background.drop(digest)

    async def open(self, revision: Revision, path: str, pid: int) -> Reader:
        file = await self.remote(revision, path)
        [reader] = self.hold(revision, [file], pid)
        hooks.opened(file.entry, file.digest, pid, reader.blob)
        try:
            self._anticipation.opening(revision, path, reader, pid)
            with hooks.waiting("open"):
                await reader.open()
            self._objects.opened(revision, pid)
        except BaseException:
            reader.close()
            raise
        return reader

    def open_built(self, revision: Revision, digest: Digest | None, pid: int) -> Reader | None:
        """A reader of this content, if it is part of the engine's build and still there."""
        items = self._cache.catalog.listing(revision).items
        item = next((number for number, item in enumerate(items) if item.digest == digest), None)
        return None if item is None else self.open_cached(revision, item, pid)

    async def probe(self, file: RemoteFile) -> None:
        """Ask the origin whether it would serve the file now."""
        if await self._tier.holds(file):
            return
        await trio.to_thread.run_sync(
            partial(file.source().locate, afresh=True), abandon_on_cancel=True
        )

    def _keep(self, revision: Revision) -> None:
        self._cache.catalog.keep(revision)
        self._objects.kept(revision)

    def _reader(self, revision: Revision, file: RemoteFile, pid: int) -> Reader:
        return Reader(
            self._scheduler, file, pid, partial(self._anticipation.siblings, revision, file)
        )

    def _remotes(self, revision: Revision, paths: list[str]) -> list[RemoteFile]:
        if revision.object_path:
            return list(self._objects.beside(revision, paths))
        items = (self._item(revision, path) for path in paths)
        return [remote for item in items if (remote := self._remote(revision, item))]

    def _item(self, revision: Revision, path: str) -> Item:
        listing = self._cache.catalog.listing(revision)
        number = listing.find(path.split("/"))
        return Item(path) if number is None else listing.items[number]

    def _remote(self, revision: Revision, item: Item) -> RemoteFile | None:
        if item.digest is None:
            return None
        if revision.object_path:
            return self._objects.remote(revision)
        public = None if revision.restricted else item.digest
        source = partial(
            self._hub.files.source, revision.repo, revision.commit, item.path, item.size, public
        )
        return RemoteFile(revision.key, revision.path(item.path), item.digest, source)
