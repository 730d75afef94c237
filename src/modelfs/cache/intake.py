"""Takes local files into the cache: checked, within the limit, and by reflink where that works."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from modelfs.cache import Cache
from modelfs.cache.blob import disk_cost
from modelfs.cache.drafts import Drafts, Offer, Outcome, identify, unknown
from modelfs.cache.entries import INTAKE, Hold
from modelfs.cache.hashing import Work
from modelfs.digest import Digest
from modelfs.errors import Busy, Corrupt


@dataclass
class Tally:
    """What the intakes of one command share."""

    expected: int = 0  # room that they will ask for
    copied: int = 0
    reflinked: int = 0


class Intake:
    """The files of one revision. They are held until it closes, and then go unless linked."""

    def __init__(self, cache: Cache, pid: int, tally: Tally) -> None:
        self._cache = cache
        self._pid = pid
        self._tally = tally
        self._key = f"{INTAKE}{secrets.token_hex(8)}"
        self._holds: list[Hold] = []
        self._expected = 0
        self._may_clone = True

    def expect(self, room: int) -> None:
        """Raise NoSpace, with nothing evicted, unless the limit leaves this much."""
        self._cache.budget.require(self._tally.expected + room, disk=False)
        self._count(room)

    async def find(self, digests: Sequence[Digest]) -> Digest | None:
        """Hold the first of these that the cache already has."""
        for digest in digests:
            while (blob := self._cache.store.intact(digest)) and blob.verified:
                if blob.published:
                    self._cache.budget.admit([digest])
                    return self._hold(digest)
                await trio.sleep(0.05)
        return None

    async def recognise(self, offers: Sequence[Offer], work: Work) -> list[Outcome | None]:
        """As `find`, for files of unknown content. It takes no room."""
        outcomes = await work.run(lambda: [identify(offer, work) for offer in offers])
        return [it if isinstance(it, Corrupt) else await self.find([it]) for it in outcomes]

    async def take(self, offers: Sequence[Offer], work: Work) -> list[Outcome]:
        """The files go to the disk together, which is far quicker for small ones."""
        budget, outcomes = self._cache.budget, []
        self._count(-min(_cost(offers), self._expected))
        if self._may_clone:
            outcomes = await self._bring(offers, work, clone=True)
        if rest := offers[len(outcomes) :]:
            self._may_clone = False
            budget.require(self._expected + _cost(rest))
            outcomes += await self._bring(rest, work, clone=False)
        return outcomes

    def close(self) -> None:
        entries = self._cache.entries
        self._count(-self._expected)
        while self._holds:
            entries.release(self._holds.pop(), touch=False)
        if entry := entries.by_key.get(self._key):
            entries.clear(entry)

    async def _bring(self, offers: Sequence[Offer], work: Work, *, clone: bool) -> list[Outcome]:
        """The outcomes end at the first file that cannot be cloned."""
        store = self._cache.store
        paths = [store.draft(unknown(offer.size)) for offer in offers]
        drafts, published = Drafts(paths), set()
        try:
            with self._cache.budget.promised(_cost(offers), disk=not clone):
                outcomes = await work.run(partial(drafts.fill, offers, work, clone=clone))
            for path, digest in zip(paths, outcomes, strict=False):
                if isinstance(digest, Corrupt):
                    continue
                if not await self.find([digest]):
                    self._publish(digest, Path(path))
                    published.add(path)
                self._tally.reflinked += digest.size if clone else 0
                self._tally.copied += 0 if clone else digest.size
            return outcomes
        finally:
            for path in drafts.end():
                if path not in published:
                    store.discard(Path(path))

    def _publish(self, digest: Digest, draft: Path) -> None:
        store = self._cache.store
        if unfinished := store.blobs.get(digest):
            if digest in self._cache.entries.held:
                raise Busy("a reader is fetching one of its files", "import it when that is done")
            store.remove(unfinished)
        store.publish(digest, draft)
        self._hold(digest)

    def _hold(self, digest: Digest) -> Digest:
        self._holds.append(self._cache.entries.hold(self._key, digest, "an import", self._pid))
        return digest

    def _count(self, room: int) -> None:
        self._expected += room
        self._tally.expected += room


def _cost(offers: Sequence[Offer]) -> int:
    return sum(disk_cost(offer.size) for offer in offers)
