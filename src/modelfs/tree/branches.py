"""When a branch or tag moves to a newer commit: never in the middle of a load."""

import logging
import time

import trio

from modelfs.cache import Cache
from modelfs.cache.catalog import Ref, Revision
from modelfs.config import Config
from modelfs.errors import ModelfsError, Offline
from modelfs.flights import Flights
from modelfs.tree.place import LEASE
from modelfs.tree.resolver import Resolver

log = logging.getLogger(__name__)

WAIT_FOR_CHECK = 1.5  # a cached model starts this late at worst, however the Hub is doing
RETRY_CHECK = 60


async def outlast_leases() -> None:
    """Return when every reader sees what a name means now."""
    await trio.sleep(LEASE + 0.05)


class Branches:
    def __init__(
        self, resolver: Resolver, cache: Cache, config: Config, nursery: trio.Nursery
    ) -> None:
        self._resolver = resolver
        self._cache = cache
        self._config = config
        self._checks = Flights[Revision | None](nursery)

    def lease(self, name: str, rev: str) -> None:
        """Keep every spelling of this name on one commit while the kernel remembers any."""
        if ref := self._cache.catalog.ref(name, rev):
            ref.still_until = max(ref.still_until, time.time() + LEASE)

    async def freshen(self, name: str, rev: str) -> bool:
        """Ask the Hub if it is time to. Move only straight after it has answered, since a move
        during an outage would trade a cached commit for one that cannot be fetched.

        False if it has not waited, so that the name still means the same.
        """
        ref, now = self._cache.catalog.ref(name, rev), time.time()
        if not ref or ref.fixed or ref.revision.imported or now < ref.retry_at:
            return False
        idle = self._is_idle(ref)
        if 0 <= now - ref.checked < self._config.branch_ttl and not (ref.newer and idle):
            return False
        check = self._checks.join(ref, lambda: self._check(ref))
        if not idle:
            return False
        with trio.move_on_after(WAIT_FOR_CHECK):
            newer = await check.result()
            if newer and self._is_idle(ref):
                self._move(ref, newer)
            return True
        ref.still_until = time.time() + max(self._config.branch_hold, LEASE)
        return True

    async def refresh(self, name: str, rev: str) -> Revision:
        """Move now, under each name of the repo, and return once every reader sees it."""
        asked = self._cache.catalog.ref(name, rev)
        if not asked or asked.fixed:
            return await self._resolver.resolve(name, rev)
        old = asked.revision
        new = await self._resolver.revision(await self._resolver.head(name, rev))
        namesakes = [ref for known in self._cache.catalog.named(old.repo) for ref in known.refs]
        for ref in {asked, *(namesakes if new.repo == old.repo else ())}:
            if ref.rev == rev:
                self._move(ref, new)
        if new is not old:
            await outlast_leases()
        return new

    async def _check(self, ref: Ref) -> Revision | None:
        """The newer revision, if the Hub has one and it may be read."""
        try:
            head = await self._resolver.head(ref.name, ref.rev)
            newer = None if head.commit == ref.revision.commit else head.commit
            revision = await self._resolver.revision(head) if newer else None
        except ModelfsError as error:
            ref.retry_at = time.time() + min(RETRY_CHECK, self._config.branch_ttl)
            if not isinstance(error, Offline):
                log.warning("%s@%s stays on its cached commit: %s", ref.name, ref.rev, error.cause)
            return None
        ref.newer, ref.checked = newer, time.time()
        if self._cache.catalog.ref(ref.name, ref.rev) is ref:
            self._cache.catalog.save(ref)
        if revision and self._cache.catalog.listing(revision).masked:
            ref.retry_at = time.time() + self._config.branch_ttl
            return None
        return revision

    def _is_idle(self, ref: Ref) -> bool:
        in_use = self._cache.entries.is_in_use(ref.revision.key, self._config.branch_hold)
        return not in_use and time.time() >= ref.still_until

    def _move(self, ref: Ref, revision: Revision) -> None:
        if ref.revision.imported:
            return
        if revision is not ref.revision:
            log.info("%s@%s moves to %s", ref.name, ref.rev, revision.commit)
        self._cache.catalog.move(ref, revision, time.time())
