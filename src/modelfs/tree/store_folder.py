"""What a store last said of one folder, and for how long that is believed.

A folder that fits one page is learned whole, by one listing, so its files age together and a
checkpoint's shards are of one moment. In a larger one, each name is asked for by itself.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from modelfs import selection
from modelfs.cache.entries import Entries
from modelfs.errors import Denied
from modelfs.origins.stores import Entry, ObjectInfo
from modelfs.tree.store_load import Load

REMEMBER_MISS = 3  # seconds
_STORM = 2  # misses in a row, after which the last listing answers the next ones
_MOST_NAMES = 5000

_Saved = tuple[str, dict[str, ObjectInfo | None]]


@dataclass(slots=True)
class Seen:
    info: ObjectInfo | None  # None for a folder
    at: float = -math.inf
    refusal: Denied | None = None  # the store will not say what this is; it may be a folder
    gone: bool = False  # a download has found that the store no longer has this version


def one_per_name(entries: list[Entry]) -> dict[str, ObjectInfo | None]:
    """A file hides a folder of its name, unless it is empty: tools mark folders that way."""
    found: dict[str, ObjectInfo | None] = {}
    for entry in sorted(entries, key=lambda e: 1 if e.info is None else 2 * bool(e.info.size)):
        found[entry.name] = entry.info
    return dict(sorted(found.items()))


@dataclass(eq=False)
class Folder:
    seen: dict[str, Seen] = field(default_factory=dict)
    whole: bool = False  # `seen` has all its names
    saved: bool = False  # the index has what `seen` has
    listed: float = -math.inf
    singly_until: float = -math.inf  # it is too large to list for a lookup, or may not be listed
    doubted: float = -math.inf  # what was seen before this time must be asked for again
    misses: int = 0
    changed: float = -math.inf  # when a listing last gave a name another version
    load: Load | None = None

    def is_fresh(self, seen: Seen, ttl: float) -> bool:
        return seen.at > max(self.doubted, time.monotonic() - ttl)

    def is_in_a_storm(self) -> bool:
        recent = self.listed > max(self.doubted, time.monotonic() - REMEMBER_MISS)
        return self.whole and recent and self.misses >= _STORM

    def is_checkpoint(self) -> bool:
        return any(map(self.is_weights, self.seen))

    def is_weights(self, name: str) -> bool:
        """Whether this file is of no use without others here."""
        return bool(selection.format_of(name)) and (
            "config.json" in self.seen or bool(selection.siblings(name, self.seen))
        )

    def is_loading(self, entries: Entries, gap: float) -> bool:
        if self.load and self.load.is_abandoned():
            self.expire()
        elif self.load and not self.load.is_recent(entries, gap):
            self.load = None
        return self.load is not None

    def expire(self) -> None:
        self.doubted, self.load = time.monotonic(), None

    def learn(self, names: dict[str, ObjectInfo | None], asked: float, *, whole: bool) -> None:
        if asked - self.listed > REMEMBER_MISS:
            self.misses = 0
        if any(name in self.seen and self.seen[name].info != names[name] for name in names):
            self.changed = time.monotonic()
        if whole:
            self.saved &= self.whole and names == self._infos()
            self.seen, self.listed = {}, asked
        else:
            self.saved &= not self.whole
        self.whole = whole
        for name, info in names.items():
            self.note(name, Seen(info, asked))

    def learn_beside_a_load(self, names: dict[str, ObjectInfo | None], asked: float) -> None:
        """Only new names, and no new weights among them."""
        for name in names.keys() - self.seen.keys():
            if not selection.format_of(name):
                self.note(name, Seen(names[name], asked))
                self.saved = False
        if asked - self.listed > REMEMBER_MISS:
            self.misses = 0
        self.listed = asked

    def note(self, name: str, seen: Seen) -> None:
        self.seen.pop(name, None)
        self.seen[name] = seen
        if len(self.seen) > _MOST_NAMES:
            del self.seen[next(iter(self.seen))]
            self.whole = False

    def pack(self, origin: str) -> bytes | None:
        return msgspec.msgpack.encode((origin, self._infos())) if self.whole else None

    @classmethod
    def unpack(cls, packed: bytes | None, origin: str) -> Folder:
        """All of it is due to be asked for again."""
        with suppress(msgspec.DecodeError):
            source, infos = msgspec.msgpack.decode(packed or b"", type=_Saved)
            if source == origin:
                seen = {name: Seen(info) for name, info in infos.items()}
                return cls(seen, whole=True, saved=True)
        return cls()

    def _infos(self) -> dict[str, ObjectInfo | None]:
        return {name: seen.info for name, seen in self.seen.items()}
