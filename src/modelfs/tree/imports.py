"""Imported revisions: how they enter the catalog, and when a snapshot becomes the Hub's commit.

A snapshot is a part of its commit, and a listing's numbers are part of node ids. So it has a key
of its own, and gives way to the commit's full listing once the Hub has shown that it serves the
same files. Until then nobody knows that they can be had again, or who may read them.
"""

import logging
import math
import time
from contextlib import closing

import trio

from modelfs.cache import Cache, hashing
from modelfs.cache.catalog import Ref, Revision
from modelfs.cache.drafts import Offer
from modelfs.cache.intake import Intake, Tally
from modelfs.config import Config
from modelfs.errors import Corrupt, ModelfsError, Offline, Unavailable
from modelfs.flights import Flights
from modelfs.listing import Item, Listing
from modelfs.origins.hub import Hub
from modelfs.recent import Recent
from modelfs.tree.branches import RETRY_CHECK, WAIT_FOR_CHECK
from modelfs.tree.files import Files
from modelfs.tree.resolver import Resolver

log = logging.getLogger(__name__)

_SWEEP_EVERY = 3600  # seconds


class Imports:
    def __init__(
        self,
        hub: Hub,
        resolver: Resolver,
        files: Files,
        cache: Cache,
        config: Config,
        nursery: trio.Nursery,
    ) -> None:
        self.adding = trio.Lock()  # one at a time, or two parts of a commit would not be joined
        self._hub = hub
        self._resolver = resolver
        self._files = files
        self._cache = cache
        self._config = config
        self._checks = Flights[Revision](nursery)
        self._asked = Recent[str, bool]()
        nursery.start_soon(self._sweep)

    async def add_folder(
        self, repo: str, revs: list[str], listing: Listing, modified: float, public: bool
    ) -> Revision:
        """The caller holds the files. Its commit id comes from its content."""
        key = f"{self._spelling(repo)}@{listing.fingerprint()[:40]}"
        revision = await self._add(key, listing, modified, public, "folder")
        for rev in revs:
            self._point(repo, rev, revision)
        return revision

    async def add_snapshot(
        self,
        repo: str,
        commit: str,
        revs: list[str],
        listing: Listing,
        modified: float,
        public: bool,
    ) -> Revision:
        """The caller holds the files. A branch that the host has on another commit stays there."""
        catalog = self._cache.catalog
        same = [known for known in catalog.named(repo) if known.commit == commit]
        whole = self.listed(repo, commit)
        if whole and _covers(full := catalog.listing(whole), listing) and not full.masked:
            revision = whole
            self._link(whole.key, listing.files)
        else:
            files = {file.path: file for file in listing.files}
            for earlier in (known for known in same if known.imported):
                files = {file.path: file for file in catalog.listing(earlier).files} | files
            listing = Listing(files.values())
            key = f"{self._spelling(repo)}@{commit}+{listing.fingerprint()[:16]}"
            revision = await self._add(key, listing, modified, public, "snapshot")
        for earlier in same:
            if earlier.is_snapshot and _covers(catalog.listing(revision), catalog.listing(earlier)):
                self._link(revision.key, catalog.listing(earlier).files)
                self._replace(earlier, revision)
            self._move_refs(earlier, revision)
        for rev in revs:
            if not catalog.ref(repo, rev):
                self._point(repo, rev, revision)
        self._share_refs(revision)
        return revision

    def listed(self, repo: str, commit: str | None) -> Revision | None:
        """The commit as the Hub has listed it, if the host knows that."""
        known = (r for r in self._cache.catalog.named(repo) if r.commit == commit)
        return next((r for r in known if not r.is_snapshot and not r.imported), None)

    async def freshen(self, revision: Revision) -> None:
        """Ask the Hub about a snapshot if it is time to. The wait is short, and none mid-load."""
        if revision.is_snapshot and not self._asked.get(revision.key):
            self._ask_again(revision, RETRY_CHECK)
            check = self._checks.join(revision, lambda: self._confirm(revision))
            entry = self._cache.entries.by_key.get(revision.key)
            with trio.move_on_after(0 if entry and entry.holds else WAIT_FOR_CHECK):
                await check.done.wait()

    async def confirm(self, snapshot: Revision) -> Revision:
        """The Hub's revision, which has taken its place. Raises the reason why none can."""
        return await self._checks.join(snapshot, lambda: self._confirm(snapshot)).result()

    def _spelling(self, repo: str) -> str:
        """As the host has it, since keys that differ only in letter case name one revision."""
        known = self._cache.catalog.repos.get(repo.lower(), {}).values()
        return next((revision.repo for revision in known if revision.imported), repo)

    async def _sweep(self) -> None:
        """Snapshots that nobody looks at must not keep their room for ever."""
        while True:
            await trio.sleep(_SWEEP_EVERY)
            for revision in list(self._cache.catalog.revisions.values()):
                if revision.imported == "snapshot" and not self._asked.get(revision.key):
                    try:
                        await self.confirm(revision)
                    except Offline, Unavailable:
                        break
                    except ModelfsError:
                        continue

    async def _confirm(self, snapshot: Revision) -> Revision:
        try:
            return await self._complete(snapshot)
        except ModelfsError as error:
            outage = isinstance(error, Offline | Unavailable)
            self._ask_again(snapshot, RETRY_CHECK if outage else math.inf)
            if not outage:
                log.info("an imported snapshot stays as it is: %s", error.cause)
            raise

    def _ask_again(self, snapshot: Revision, seconds: float) -> None:
        self._asked.put(snapshot.key, True, min(seconds, self._config.branch_ttl))

    async def _complete(self, snapshot: Revision) -> Revision:
        catalog, ours = self._cache.catalog, self._cache.catalog.listing(snapshot)
        head = await self._resolver.head(snapshot.repo, snapshot.commit)
        theirs = await self._hub.listing(head.repo, head.commit)
        largest = max(ours.files, key=lambda file: file.size)
        await self._files.probe(await self._files.remote(snapshot, largest.path))
        if head.commit != snapshot.commit or theirs.masked:
            raise _differs()
        by_path = {file.path: file for file in theirs.files}
        with closing(Intake(self._cache, 0, Tally())) as intake:
            for file in ours.files:
                await self._reconcile(intake, file, by_path.get(file.path))
            key = f"{head.repo}@{head.commit}"
            whole = await catalog.add(key, head.restricted, head.modified, theirs)
            if snapshot.key in catalog.revisions:  # or else it was removed meanwhile
                self._link(key, [by_path[file.path] for file in ours.files])
                self._replace(snapshot, whole)
        if head.repo.lower() != snapshot.repo.lower():
            self._point(snapshot.repo, snapshot.commit, whole)
            self._share_refs(whole)
        catalog.restrict(head.repo, head.commit, head.restricted)
        return whole

    async def _reconcile(self, intake: Intake, ours: Item, theirs: Item | None) -> None:
        """A file that came with no hash may be the Hub's under another kind of digest."""
        if theirs == ours:
            return
        blob = self._cache.store.complete(ours.digest)
        if not (theirs and theirs.digest and blob and theirs.size == ours.size):
            raise _differs()
        with blob.open() as file:
            offer = Offer(file.fileno(), ours.size, [theirs.digest])
            if await intake.take([offer], hashing.Work()) != [theirs.digest]:
                raise _differs()

    async def _add(
        self, key: str, listing: Listing, modified: float, public: bool, imported: str
    ) -> Revision:
        """Its files are linked first, so that no crash leaves an import that may be evicted."""
        catalog, entries = self._cache.catalog, self._cache.entries
        self._link(key, listing.files)
        try:
            revision = await catalog.add(key, not public, modified, listing, imported)
        except ModelfsError:
            if key not in catalog.revisions and (entry := entries.by_key.get(key)):
                entries.clear(entry)
            raise
        catalog.restrict_one(revision, not public)
        return revision

    def _link(self, key: str, files: list[Item]) -> None:
        entries = self._cache.entries
        for file in files:
            if file.digest and file.digest in self._cache.store.blobs:
                entries.link(key, file.digest)
                entries.reweigh(file.digest)
        entries.touch(key)

    def _replace(self, old: Revision, new: Revision) -> None:
        """`new` has all of its files. What is open in the old one stays until it is evicted."""
        if old is new:
            return
        catalog, entries = self._cache.catalog, self._cache.entries
        self._move_refs(old, new)
        if (entry := entries.by_key.get(old.key)) and entry.pinned and new.key in entries.by_key:
            entries.pin(entries.by_key[new.key], True)
            entries.pin(entry, False)
        catalog.release(old)
        if not (entry and entry.holds):
            if entry:
                entries.clear(entry)
            catalog.forget(old)

    def _move_refs(self, old: Revision, new: Revision) -> None:
        for ref in list(old.refs):
            self._cache.catalog.move(ref, new, time.time())

    def _share_refs(self, revision: Revision) -> None:
        """Commands give paths under the repo's present name, which must need no network either."""
        for rev in {ref.rev for ref in revision.refs}:
            if not self._cache.catalog.ref(revision.repo, rev):
                self._point(revision.repo, rev, revision)

    def _point(self, repo: str, rev: str, revision: Revision) -> None:
        catalog = self._cache.catalog
        if ref := catalog.ref(repo, rev):
            catalog.move(ref, revision, time.time())
        else:
            catalog.save(Ref(repo.lower(), rev, revision, time.time()))


def _covers(whole: Listing, part: Listing) -> bool:
    return set(whole.files).issuperset(part.files)


def _differs() -> Corrupt:
    return Corrupt(
        "the Hub does not serve the same files for this commit",
        "remove the import with modelfs rm to get the Hub's",
    )
