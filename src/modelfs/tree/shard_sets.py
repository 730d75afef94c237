"""Which shards to start on, ahead of a loader that opens them all before it reads any."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from modelfs.listing import Listing
from modelfs.selection import split_shard
from modelfs.transfer.reader import Reader

_AHEAD = 4  # for each one opened
_MOST_AHEAD = 256
_MANY = 3  # shards that one process has open

Shard = tuple[int, str]  # its number and its path


class ShardSet:
    def __init__(self, paths: Iterable[str], opened: set[str]) -> None:
        self._all = sorted(map(_shard, paths))
        self._untouched = [shard for shard in self._all if shard[1] not in opened]
        self._opened = len(self._all) - len(self._untouched)
        self._ahead: set[str] = set()

    def after(self, path: str, most: int) -> list[str]:
        """The others, from the next one on and round again."""
        at, count = bisect_left(self._all, _shard(path)), len(self._all)
        return [self._all[(at + step) % count][1] for step in range(1, min(most + 1, count))]

    def opened(self, path: str, *, indexed: bool) -> list[str]:
        """The shards to start on. Call once for each path. An index counts as one of the set."""
        untouched = self._untouched
        at = bisect_left(untouched, shard := _shard(path))
        if untouched[at : at + 1] == [shard]:
            del untouched[at]
        self._ahead.discard(path)
        room = max(0, min(_AHEAD * (self._opened + indexed), _MOST_AHEAD) - len(self._ahead))
        self._opened += 1
        taken = untouched[at : at + room]
        del untouched[at : at + room]
        wrapped = untouched[: room - len(taken)]
        del untouched[: len(wrapped)]
        paths = [path for _, path in taken + wrapped]
        self._ahead.update(paths)
        return paths


class Load:
    """What has been opened of one revision lately."""

    def __init__(self) -> None:
        self.opened: set[str] = set()
        self.indexed = False
        self._held: dict[int, list[Reader]] = {}  # by process
        self._sets: dict[str, dict[str, ShardSet]] = {}  # by what is before and after the number

    def holds_many(self, reader: Reader, pid: int) -> bool:
        """Whether this shard is the one with which the process comes to have many open."""
        held = [other for other in self._held.get(pid, ()) if not other.closed]
        if len(held) >= _MANY or any(other.file.path == reader.file.path for other in held):
            return False
        self._held[pid] = [*held, reader]
        return len(held) + 1 == _MANY

    def set_of(self, path: str, listing: Listing) -> ShardSet | None:
        if not (shard := split_shard(path)):
            return None
        before, _, after = shard
        if before not in self._sets:
            self._sets[before] = self._find(before, listing)
        return self._sets[before].get(after)

    def _find(self, before: str, listing: Listing) -> dict[str, ShardSet]:
        """Paths that begin alike are neighbours in the listing, so no others are looked at."""
        files, found = listing.files, defaultdict[str, list[str]](list)
        at = bisect_left(files, before, key=lambda file: file.path)
        while at < len(files) and (path := files[at].path).startswith(before):
            if (shard := split_shard(path)) and shard[0] == before:
                found[shard[2]].append(path)
            at += 1
        return {after: ShardSet(paths, self.opened) for after, paths in found.items()}


def _shard(path: str) -> Shard:
    shard = split_shard(path)
    return (shard[1] if shard else 0), path
