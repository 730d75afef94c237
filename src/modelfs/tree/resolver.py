"""From a repo's name and a revision's name to a commit and its listing, with few Hub calls."""

import time

import trio

from modelfs import names
from modelfs.cache.catalog import Catalog, Ref, Revision
from modelfs.errors import Denied, ModelfsError, NoSuchRepo, NoSuchRevision, Offline, Unavailable
from modelfs.flights import Flights
from modelfs.origins.hub import Head, Hub
from modelfs.recent import Recent
from modelfs.shared.directory import Directory
from modelfs.tree.policy import Policy

_REMEMBER_MISS = 60  # seconds
_REMEMBER_FAULT = 3  # so that one failed load does not wait out an outage once for every stat
_REMEMBER_HEAD = 3  # from finding that a repo exists to entering its default branch


class Resolver:
    def __init__(
        self,
        hub: Hub,
        directory: Directory,
        catalog: Catalog,
        policy: Policy,
        nursery: trio.Nursery,
    ) -> None:
        self._policy = policy
        self._hub = hub
        self._directory = directory
        self._catalog = catalog
        self._heads = Flights[Head](nursery)
        self._revisions = Flights[Revision](nursery)
        self._fresh = Recent[tuple[str, str], Head]()
        self._existing = Recent[str, bool]()
        self._misses = Recent[tuple[str, str | None], ModelfsError]()
        self._masked = Recent[str, bool]()
        self._credentials = hub.gate.credentials()

    def known(self, name: str, rev: str) -> Revision | None:
        """The answer if the host has it, None if only the Hub does. Raises a recent miss."""
        if ref := self._catalog.ref(name, rev):
            return ref.revision
        matches = [r for r in self._catalog.named(name) if names.abbreviates(rev, r.commit)]
        if len({revision.commit for revision in matches}) == 1:
            return matches[0]
        self._raise_miss(name, rev)
        return None

    async def resolve(self, name: str, rev: str) -> Revision:
        return (
            self.known(name, rev)
            or await self._revisions.join(
                (name.lower(), rev), lambda: self._resolve(name, rev)
            ).result()
        )

    def known_repo(self, name: str) -> bool:
        """True if the repo exists, False if only the Hub can tell. Raises a recent miss."""
        if self._catalog.knows(name) or self._existing.get(name.lower()):
            return True
        self._raise_miss(name, names.DEFAULT_REV)
        return False

    async def find_repo(self, name: str) -> None:
        try:
            head = await self.head(name, names.DEFAULT_REV)
            self._fresh.put((name.lower(), names.DEFAULT_REV), head, _REMEMBER_HEAD)
        except NoSuchRevision:
            pass
        except Offline, Unavailable:
            if not await self._directory.has_repo(name):
                raise
        self._existing.put(name.lower(), True, 3600)

    async def head(self, name: str, rev: str) -> Head:
        """Ask the Hub, or the shared tier if the Hub is away."""
        return await self._heads.join((name.lower(), rev), lambda: self._head(name, rev)).result()

    async def revision(self, head: Head) -> Revision:
        key = f"{head.repo}@{head.commit}"
        return self._catalog.revisions.get(key) or await self._list(key, head)

    async def unmask(self, revision: Revision) -> None:
        """List a gated revision again, in case the token has been granted access since."""
        self._notice_new_token()
        if not self._masked.get(revision.key):
            await self._list(
                revision.key, Head(revision.repo, revision.commit, True, revision.modified)
            )

    def forget_misses(self) -> None:
        self._misses.clear()
        self._masked.clear()

    async def _resolve(self, name: str, rev: str) -> Revision:
        head = self._fresh.get((name.lower(), rev)) or await self.head(name, rev)
        self._fresh.drop((name.lower(), rev))
        try:
            revision = await self.revision(head)
        except ModelfsError as error:
            self._note_miss(name, rev, error)
            raise
        for spelling in (name.lower(), head.repo.lower()):
            if not self._catalog.ref(spelling, rev):
                self._catalog.save(Ref(spelling, rev, revision, time.time()))
        return self._catalog.refs[name.lower()][rev].revision

    async def _head(self, name: str, rev: str) -> Head:
        self._notice_new_token()
        self._policy.require_name(name)
        try:
            head = await self._directory.head(name, rev)
        except ModelfsError as error:
            self._note_miss(name, rev, error)
            raise
        self._catalog.restrict(head.repo, head.commit, head.restricted)
        self._policy.require_head(name, head)
        return head

    async def _list(self, key: str, head: Head) -> Revision:
        async def work() -> Revision:
            listing = await self._directory.listing(head)
            if listing.masked:
                self._masked.put(key, True, 10)
            return await self._catalog.add(key, head.restricted, head.modified, listing)

        return await self._revisions.join(key, work).result()

    def _note_miss(self, name: str, rev: str, error: ModelfsError) -> None:
        # A 404 that does not say what is missing may be a mirror that is restarting.
        certain = isinstance(error, NoSuchRepo | NoSuchRevision | Denied)
        seconds = _REMEMBER_MISS if certain else _REMEMBER_FAULT
        key = name.lower(), None if isinstance(error, NoSuchRepo) else rev
        self._misses.put(key, error, seconds)

    def _raise_miss(self, name: str, rev: str) -> None:
        self._notice_new_token()
        error = self._misses.get((name.lower(), None)) or self._misses.get((name.lower(), rev))
        if error:
            raise error.with_traceback(None)

    def _notice_new_token(self) -> None:
        if (credentials := self._hub.gate.credentials()) != self._credentials:
            self._credentials = credentials
            self.forget_misses()
