"""The hard limit.

Room is promised early and taken late. `admit` lets a file be opened only if all of it fits
beside what cannot be evicted, and evicts nothing. `claim` then evicts just enough for each range
that is about to be fetched, which `admit` has made sure is possible.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from modelfs.cache import eviction, worth
from modelfs.cache.blob import Blob, disk_cost
from modelfs.cache.entries import Entries, Entry
from modelfs.cache.mapped import Mapped
from modelfs.cache.store import Store
from modelfs.digest import Digest
from modelfs.errors import NoSpace, as_error
from modelfs.telemetry import files as usage_files
from modelfs.telemetry import hooks
from modelfs.units import GB, MIB, format_size

log = logging.getLogger(__name__)

DEFAULT_LIMIT = 256 * GB
SLACK = MIB  # for the index's log and for folders, which grow between two measurements

_RANKING_LASTS = 0.005  # seconds for each entry, so that ranking takes a fixed share of the time
_FEW = 100  # entries, which are ranked afresh each time

Group = tuple[Entry, Sequence[Digest]]


class Budget:
    def __init__(
        self,
        store: Store,
        entries: Entries,
        mapped: Mapped,
        limit: int | None,
        min_free: int | None,
    ) -> None:
        self._store = store
        self._entries = entries
        self._mapped = mapped
        self._promised = 0
        self._off_disk = 0  # promised out of the limit alone
        self.uploading = Counter[str]()  # by entry; these go only when no other can
        self.link_rate = 100e6  # bytes a second, until the scheduler has measured it
        self._last_ceiling = 0  # spares each warm open the measuring
        self._largest_record = 0
        self._ranking = deque[tuple[Entry, float]]()  # with the last use that each was ranked by
        self._ranked_until = 0.0
        self._set(limit, min_free)

    def resize(self, limit: int | None, min_free: int | None) -> None:
        """Apply new settings, and evict down to them as far as holds and pins allow.

        A disk that others have filled is no cause to evict, unless the floor itself was raised.
        """
        floor = self._min_free
        self._set(limit, min_free)
        room = self._capacity() if self._min_free > floor else self._ceiling()
        if (over := self._store.used - room) > 0:
            try:
                self._evict(self._victims(self._groups(), over)[0])
            except OSError as error:
                log.warning("the cache stays over its limit: %s", as_error(error))

    def _set(self, limit: int | None, min_free: int | None) -> None:
        disk_size, _ = self._store.disk()
        self._min_free = min(5 * GB, disk_size // 20) if min_free is None else min_free
        self.limit = limit or min(DEFAULT_LIMIT, max(0, disk_size - self._min_free))
        self._ceiling()

    def used(self) -> int:
        usage = usage_files.size(self._store.folder)
        return self._store.used + self._store.overhead() + self._promised + usage

    def available(self) -> int:
        return max(0, self._capacity() - self._store.used)

    def spare(self) -> int:
        """What eviction could make free."""
        return max(0, self._capacity() - self._entries.reserved)

    def taken(self) -> int:
        """What is open, pinned, imported or promised."""
        return self._entries.reserved + self._promised

    def first_to_go(self, entries: Iterable[Entry]) -> list[Entry]:
        def facts(entry: Entry) -> worth.Facts:
            if entry.seconds is None:  # only the rate counts, so a model's files need no sum
                return worth.Facts(entry.last_used, 1, 1 / self.link_rate)
            return worth.Facts(entry.last_used, max(1, self._entries.cached(entry)), entry.seconds)

        ordered = worth.order(entries, time.time(), facts)
        return sorted(ordered, key=lambda entry: entry.key in self.uploading)

    def admit(self, digests: Iterable[Digest]) -> None:
        """Raise NoSpace unless these files can be held along with what already is."""
        entries = self._entries
        wanted = {digest for digest in digests if digest not in entries.held}
        need = sum(disk_cost(d.size) - entries.protected.get(d, 0) for d in wanted)
        if all(map(self._store.complete, wanted)):
            # These add nothing to the disk, but may be the room that an open file was promised.
            tight = entries.reserved + need > self._last_ceiling
            if tight and not all(map(self._store.complete, entries.held)):
                raise self._no_room(need)
        elif entries.reserved + need > self._capacity():
            raise self._no_room(need)

    def would_evict(self, blob: Blob, blocks: range) -> bool:
        return self._store.price(blob, blocks) > self.available()

    def claim(self, blob: Blob, blocks: range) -> None:
        """Pay for blocks that are about to be written."""
        price = self._store.price(blob, blocks)
        if blob.digest in self._entries.held:
            self._make_room(price, self._groups())
        else:
            owner = max(self._entries.owners[blob.digest], key=lambda entry: entry.last_used)
            self._make_spare_room(price, self._groups(colder_than=owner))
        self._store.claim(blob, blocks)
        self._entries.reweigh(blob.digest)

    def promise(self, size: int) -> None:
        """Set room aside for a build or a copy to grow into. A negative size gives it back."""
        if size > 0:
            self._make_spare_room(size, self._groups())
        self._promised += size

    @contextmanager
    def promised(self, size: int, *, disk: bool = True) -> Iterator[None]:
        """Without `disk`, only the limit counts, and nothing is evicted for the disk's floor."""
        if disk:
            self.promise(size)
        else:
            self.require(size, disk=False)
            if (need := self._store.used + size - self._ceiling()) > 0:
                self._evict(self._victims(self._groups(), need)[0])
            self._off_disk += size
        try:
            yield
        finally:
            if disk:
                self._promised -= size
            else:
                self._off_disk -= size

    def require(self, size: int, *, disk: bool = True) -> None:
        """Raise NoSpace unless eviction could make this much room."""
        if self._entries.reserved + size > (self._capacity() if disk else self._ceiling()):
            raise self._no_room(size, disk=disk)

    def allow_for_record(self, size: int) -> None:
        """A pin may copy a listing of this size at any time."""
        self._largest_record = max(self._largest_record, size)

    def _ceiling(self) -> int:
        """Bytes of content that the limit allows."""
        slack = SLACK + self._largest_record + self._off_disk + usage_files.share(self.limit)
        self._last_ceiling = self.limit - self._store.overhead() - self._promised - slack
        return self._last_ceiling

    def _capacity(self) -> int:
        """Bytes of content that both the limit and the disk allow."""
        _, free = self._store.disk()
        return min(self._ceiling(), self._store.used + free - self._promised - self._min_free)

    def _make_spare_room(self, size: int, groups: Iterable[Group]) -> None:
        """Room for bytes that nobody was promised, so never out of an open file's share."""
        self.require(size)
        self._make_room(size, groups)

    def _make_room(self, size: int, groups: Iterable[Group]) -> None:
        if (need := self._store.used + size - self._capacity()) > 0:
            victims, freed = self._victims(groups, need)
            if freed < need:
                raise self._no_room(size)
            self._evict(victims)

    def _groups(self, colder_than: Entry | None = None) -> Iterator[Group]:
        """Idle entries whole, least worth keeping first; at the last, closed files of busy ones.

        Work that no reader waits for names its own entry, and only displaces colder, idle ones.
        """
        self._mapped.sweep()
        protected = self._entries.protected
        entries = []
        for entry in self._ranked():
            entries.append(entry)
            if entry is colder_than:
                return
            if not entry.holds and not entry.is_safe:
                yield entry, [digest for digest in entry.files if digest not in protected]
        for entry in entries:
            if entry.holds and not entry.is_safe:
                yield from ((entry, [digest]) for digest in entry.files if digest not in protected)

    def _ranked(self) -> Iterator[Entry]:
        """As `first_to_go` of all entries. Most evictions end within what was ranked earlier."""
        by_key, ranking = self._entries.by_key, self._ranking

        def stands(entry: Entry, last_used: float) -> bool:
            return by_key.get(entry.key) is entry and entry.last_used == last_used

        given = set()
        if time.monotonic() < self._ranked_until:
            while ranking and not stands(*ranking[0]):
                ranking.popleft()
            for entry, last_used in ranking:
                if stands(entry, last_used):
                    given.add(entry)
                    yield entry
        ranked = self.first_to_go(by_key.values())
        self._ranking = deque((e, e.last_used) for e in ranked if not e.is_safe)
        self._ranked_until = time.monotonic() + _RANKING_LASTS * (len(ranked) - _FEW)
        yield from (entry for entry in ranked if entry not in given)

    def _victims(self, groups: Iterable[Group], need: int) -> tuple[list[Group], int]:
        blobs, owners = self._store.blobs, self._entries.owners
        return eviction.choose(
            groups, need, lambda d: blobs[d].charged if d in blobs else 0, lambda d: len(owners[d])
        )

    def _evict(self, victims: list[Group]) -> None:
        for entry, digests in victims:
            freed, before = self._entries.freed_by(digests), self._store.used
            # An idle entry also lets go of what others keep, or it would never leave the index.
            for digest in digests if entry.holds else list(entry.files):
                self._entries.unlink(entry, digest)
            if digests:
                hooks.evicted(entry.key, freed)
                size = format_size(before - self._store.used)
                log.info("evicted %s of %s", size, entry.key.lstrip("/") or "unclaimed files")

    def _no_room(self, need: int, *, disk: bool = True) -> NoSpace:
        taken = f"{format_size(self._entries.reserved)} is open or pinned"
        if any(entry.imported for entry in self._entries.by_key.values()):
            taken += ", imports included"
        if disk and self._capacity() < self._ceiling():
            free = format_size(max(0, self._store.disk()[1]))
            return NoSpace(
                f"no room for {format_size(need)}: the cache's disk has {free} free, "
                f"{format_size(self._min_free)} must stay free, and {taken}",
                "free some disk space, close or unpin a model, or lower min_free",
            )
        return NoSpace(
            f"no room for {format_size(need)}: the limit is {format_size(self.limit)}, and {taken}",
            "raise the limit, or close or unpin a model",
        )
