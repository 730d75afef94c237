"""Who uses which content. An entry is the unit of eviction: a revision or an engine."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from modelfs.cache.blob import disk_cost
from modelfs.cache.index import Index
from modelfs.cache.store import Store
from modelfs.digest import Digest
from modelfs.recent import Recent

UNCLAIMED = ""  # the entry of files that a crash left with no other
INTAKE = "/intake/"  # begins the key of files that are on their way in; it is never saved
_SAVE_EVERY = 5  # seconds between writes of one entry's last use


@dataclass(eq=False, slots=True)
class Entry:
    key: str
    last_used: float = 0
    pinned: bool = False
    seconds: float | None = None  # that it took to build; an engine is only of use whole
    saved: float = 0  # the last use that the index has
    files: dict[Digest, None] = field(default_factory=dict)  # least recently opened first
    holds: set[Hold] = field(default_factory=set)
    imported: bool = False  # and so cannot be had again
    whole: bool | None = None  # whether an engine has all its files; None until somebody asks

    @property
    def is_safe(self) -> bool:
        """Whether even its closed files are safe from eviction."""
        return self.pinned or self.imported or (self.seconds is not None and bool(self.holds))


@dataclass(eq=False, slots=True)
class Hold:
    """Keeps one file from eviction, and room for all of it, while it is open or prefetched."""

    entry: Entry
    digest: Digest
    path: str
    pid: int


class Entries:
    def __init__(self, store: Store, index: Index) -> None:
        self.by_key: dict[str, Entry] = {}
        self.owners: dict[Digest, list[Entry]] = {}
        self.held = Counter[Digest]()
        self.protected: dict[Digest, int] = {}  # bytes of each file that eviction cannot get back
        self.reserved = 0  # their sum
        self.on_change: Callable[[str], None] = lambda _: None  # an entry came or went
        self._maybe_safe: set[Entry] = set()  # pinned, imported or held
        self._departed = Recent[str, Entry]()
        self._store = store
        self._index = index
        self._load()
        store.on_remove = self._lose

    def _load(self) -> None:
        blobs, owners = self._store.blobs, self.owners
        for key, used, pinned, seconds in self._index.read("SELECT * FROM entries"):
            self.by_key[key] = Entry(key, used, bool(pinned), seconds, used)
        query = "SELECT entry, ifnull(group_concat(digest, ' '), '') FROM uses GROUP BY entry"
        for key, digests in self._index.read(query):
            entry = self.by_key.get(key)
            for name in digests.split(" "):
                if entry and (blob := blobs.get(name)):
                    entry.files[digest := blob.digest] = None
                    if digest in owners:
                        owners[digest].append(entry)
                    else:
                        owners[digest] = [entry]
                else:
                    self._index.write("DELETE FROM uses WHERE entry = ? AND digest = ?", key, name)
        if len(owners) < len(blobs):
            for digest in blobs.keys() - owners.keys():
                self._join(self._entry(UNCLAIMED), digest)
        for entry in list(self.by_key.values()):
            if entry.pinned:
                self._maybe_safe.add(entry)
                self._protect(entry)
            elif not entry.files:
                self._drop_if_empty(entry)

    def link(self, key: str, digest: Digest) -> Entry:
        """Count the file as part of the entry."""
        entry = self._entry(key)
        if digest in entry.files:
            entry.files[digest] = entry.files.pop(digest)
            return entry
        if not entry.files:
            entry.last_used = time.time()
            self._save(entry)
        self._join(entry, digest)
        self._write("INSERT OR IGNORE INTO uses VALUES (?, ?)", key, str(digest))
        if (first := self.owners[digest][0]).key == UNCLAIMED:
            self.unlink(first, digest)
        return entry

    def unlink(self, entry: Entry, digest: Digest) -> None:
        """Take the file out of the entry, and off the disk if no other entry has it."""
        if len(self.owners[digest]) == 1 and (blob := self._store.blobs.get(digest)):
            self._store.remove(blob)
        self.owners[digest].remove(entry)
        if not self.owners[digest]:
            del self.owners[digest]
        del entry.files[digest]
        entry.whole = False
        self._write("DELETE FROM uses WHERE entry = ? AND digest = ?", entry.key, str(digest))
        self.reweigh(digest)
        self._drop_if_empty(entry)

    def clear(self, entry: Entry) -> None:
        """Take every file out of an entry that has no holds."""
        for digest in list(entry.files):
            self.unlink(entry, digest)

    def tidy(self, digest: Digest) -> None:
        """Forget a file of which nothing was fetched, once nobody holds it."""
        if digest in self._store.condemned:  # a repair will look for its owners
            return
        blob = self._store.blobs.get(digest)
        if digest not in self.held and not (blob and (blob.verified or 1 in blob.claimed)):
            for entry in list(self.owners.get(digest, ())):
                self.unlink(entry, digest)

    def hold(self, key: str, digest: Digest, path: str, pid: int) -> Hold:
        hold = Hold(self.link(key, digest), digest, path, pid)
        hold.entry.holds.add(hold)
        self.held[digest] += 1
        self._reweigh_hold(hold)
        self.touch(key)
        return hold

    def release(self, hold: Hold, *, touch: bool = True) -> None:
        hold.entry.holds.remove(hold)
        self.held[hold.digest] -= 1
        if not self.held[hold.digest]:
            del self.held[hold.digest]
        self._reweigh_hold(hold)
        if touch:
            self.touch(hold.entry.key)
        self.tidy(hold.digest)

    def touch(self, key: str) -> None:
        if entry := self.by_key.get(key):
            entry.last_used = time.time()
            if entry.last_used - entry.saved > _SAVE_EVERY:
                self._save(entry)

    def pin(self, entry: Entry, pinned: bool) -> None:
        entry.pinned = pinned
        self._note_safety(entry)
        self._save(entry)
        for digest in entry.files:
            self.reweigh(digest)
        self._drop_if_empty(entry)

    def mark_imported(self, key: str, imported: bool) -> None:
        entry = self._entry(key)
        entry.imported = imported
        self._note_safety(entry)
        if imported:
            return self._protect(entry)
        for digest in entry.files:
            self.reweigh(digest)
        self._drop_if_empty(entry)

    def is_in_use(self, key: str, within: float) -> bool:
        """Whether a load may be under way. That outlasts the eviction of what it has read."""
        entry = self.by_key.get(key) or self._departed.get(key) or Entry(key)
        return bool(entry.holds) or entry.pinned or time.time() - entry.last_used < within

    def cached(self, entry: Entry) -> int:
        return sum(blob.present for blob in map(self._store.blobs.get, entry.files) if blob)

    def freed_by(self, digests: Iterable[Digest]) -> dict[str, int]:
        """The bytes of each file that would leave the disk if its entry let go of it."""
        blobs = filter(None, map(self._store.blobs.get, digests))
        return {blob.digest: blob.present for blob in blobs if len(self.owners[blob.digest]) == 1}

    def reweigh(self, digest: Digest) -> None:
        """Call after anything that may change how much of this file is safe from eviction."""
        self.reserved -= self.protected.pop(digest, 0)
        blob = self._store.blobs.get(digest)
        if digest in self.held:
            self.protected[digest] = disk_cost(digest.size)
        elif blob and self._has_safe_owner(digest):
            self.protected[digest] = blob.charged
        self.reserved += self.protected.get(digest, 0)

    def save_all(self) -> None:
        for entry in self.by_key.values():
            if entry.last_used != entry.saved:
                self._save(entry)

    def _has_safe_owner(self, digest: Digest) -> bool:
        """Thousands of revisions may share a file, or be pinned, so this looks at the fewer."""
        owners = self.owners.get(digest, ())
        suspects = owners if len(owners) < len(self._maybe_safe) else self._maybe_safe
        return any(entry.is_safe and digest in entry.files for entry in suspects)

    def _note_safety(self, entry: Entry) -> None:
        if entry.pinned or entry.imported or entry.holds:
            self._maybe_safe.add(entry)
        else:
            self._maybe_safe.discard(entry)

    def _reweigh_hold(self, hold: Hold) -> None:
        self._note_safety(entry := hold.entry)
        first_or_last = entry.seconds is not None and len(entry.holds) <= 1
        for digest in entry.files if first_or_last else [hold.digest]:
            self.reweigh(digest)

    def _entry(self, key: str) -> Entry:
        if key not in self.by_key:
            self.by_key[key] = Entry(key)
            self.on_change(key)
        return self.by_key[key]

    def _protect(self, entry: Entry) -> None:
        """As `reweigh` for each file of a safe entry, with no look at the file's other owners."""
        for digest in entry.files:
            if digest not in self.protected and (blob := self._store.blobs.get(digest)):
                self.protected[digest] = blob.charged
                self.reserved += blob.charged

    def _lose(self, digest: Digest) -> None:
        for entry in self.owners.get(digest, ()):
            entry.whole = False
        self.reweigh(digest)

    def _join(self, entry: Entry, digest: Digest) -> None:
        entry.files[digest] = None
        self.owners.setdefault(digest, []).append(entry)
        if entry.pinned or entry.imported:
            self.reweigh(digest)

    def _save(self, entry: Entry) -> None:
        entry.saved = entry.last_used
        row = entry.key, entry.last_used, entry.pinned, entry.seconds
        self._write("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", *row)

    def _write(self, sql: str, key: str, *values: object) -> None:
        if not key.startswith(INTAKE):
            self._index.write(sql, key, *values)

    def _drop_if_empty(self, entry: Entry) -> None:
        if not entry.files and not entry.pinned and not entry.imported:
            self._departed.put(entry.key, self.by_key.pop(entry.key), math.inf)
            self._write("DELETE FROM entries WHERE key = ?", entry.key)
            self.on_change(entry.key)
