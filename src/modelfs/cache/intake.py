"""Takes local files into the cache: checked, within the limit, and by reflink where that works."""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from modelfs.cache import Cache
from modelfs.cache.blob import disk_cost
from modelfs.cache.entries import INTAKE, Hold
from modelfs.cache.hashing import Work
from modelfs.digest import Digest
from modelfs.errors import Busy, Corrupt
from modelfs.units import MIB

_FICLONE = 0x40049409
_WRITE_BACK_EVERY = 16 * MIB
_OF_THE_CACHE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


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

    async def recognise(self, source: int, size: int, work: Work) -> Digest | None:
        """As `find`, for a file of unknown content. It takes no room."""
        with _reading():
            return await self.find([await work.run(partial(_read, work, source, size))])

    async def take(self, source: int, size: int, digests: Sequence[Digest], work: Work) -> Digest:
        """Raises Corrupt for a fault of this file alone. With no digests, any content will do."""
        cache, cost = self._cache, disk_cost(size)
        draft = Path(cache.store.draft(_unknown(size)))
        draft.touch(0o600, exist_ok=False)
        try:
            self._count(-min(cost, self._expected))
            with _reading():
                digest = None
                if self._may_clone:
                    with cache.budget.promised(cost, disk=False):
                        digest = await work.run(partial(_clone, work, source, draft, size, digests))
                if digest:
                    self._tally.reflinked += size
                else:
                    self._may_clone = False
                    cache.budget.require(self._expected + cost)
                    with cache.budget.promised(cost):
                        digest = await work.run(partial(_copy, work, source, draft, size, digests))
                    self._tally.copied += size
            return await self.find([digest]) or self._publish(digest, draft)
        finally:
            cache.store.discard(draft)

    def close(self) -> None:
        entries = self._cache.entries
        self._count(-self._expected)
        while self._holds:
            entries.release(self._holds.pop(), touch=False)
        if entry := entries.by_key.get(self._key):
            entries.clear(entry)

    def _publish(self, digest: Digest, draft: Path) -> Digest:
        store = self._cache.store
        if unfinished := store.blobs.get(digest):
            if digest in self._cache.entries.held:
                raise Busy("a reader is fetching one of its files", "import it when that is done")
            store.remove(unfinished)
        store.publish(digest, draft)
        return self._hold(digest)

    def _hold(self, digest: Digest) -> Digest:
        self._holds.append(self._cache.entries.hold(self._key, digest, "an import", self._pid))
        return digest

    def _count(self, room: int) -> None:
        self._expected += room
        self._tally.expected += room


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _OF_THE_CACHE:
            raise
        raise Corrupt(f"it cannot be read: {error.strerror}") from None


def _unknown(size: int) -> Digest:
    return Digest.of("sha256", "0" * 64, size)


def _clone(
    work: Work, source: int, draft: Path, size: int, digests: Sequence[Digest]
) -> Digest | None:
    """The clone is what gets hashed, since the source may change afterwards."""
    with _unchanged(source, size), draft.open("r+b", buffering=0) as file:
        try:
            fcntl.ioctl(file, _FICLONE, source)
        except OSError:
            file.truncate(0)
            return None
        digest = _digest(work.chunks(file.fileno()), size, digests)
        os.fsync(file.fileno())
    return digest


def _copy(work: Work, source: int, draft: Path, size: int, digests: Sequence[Digest]) -> Digest:
    def written() -> Iterator[memoryview]:
        started = 0
        for chunk in work.chunks(source):
            yield chunk
            file.write(chunk)
            if work.done - started >= _WRITE_BACK_EVERY:  # so that the disk works beside the hash
                os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
                started = work.done

    with _unchanged(source, size), draft.open("r+b") as file:
        digest = _digest(written(), size, digests)
        file.flush()
        os.fsync(file.fileno())
    return digest


def _read(work: Work, source: int, size: int) -> Digest:
    with _unchanged(source, size):
        return _digest(work.chunks(source), size, ())


def _digest(chunks: Iterator[memoryview], size: int, digests: Sequence[Digest]) -> Digest:
    hashers, left = {d: d.hasher() for d in digests or [_unknown(size)]}, size
    for chunk in chunks:
        if (left := left - len(chunk)) < 0:
            break
        for hasher in hashers.values():
            hasher.update(chunk)
    if left:
        raise _changed()
    for digest, hasher in hashers.items():
        if not digests:
            return Digest.of("sha256", hasher.hexdigest(), size)
        if digest.matches(hasher):
            return digest
    raise Corrupt("its content does not match its hash")


@contextmanager
def _unchanged(source: int, size: int) -> Iterator[None]:
    before = os.fstat(source)
    if not stat.S_ISREG(before.st_mode) or before.st_size != size:
        raise _changed()
    yield
    if os.fstat(source).st_mtime_ns != before.st_mtime_ns:
        raise _changed()


def _changed() -> Corrupt:
    return Corrupt("it changed during the import")
