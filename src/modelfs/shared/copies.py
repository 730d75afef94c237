"""A file's copy in the tier. Each block is checked as it arrives, before any reader can see it."""

import io
import time
from collections.abc import Buffer

import xxhash

from modelfs.cache.blob import Blob
from modelfs.digest import Digest
from modelfs.errors import Corrupt, NotFound, Unavailable
from modelfs.origins.protocol import Stream
from modelfs.origins.stores import ObjectInfo
from modelfs.shared import layout
from modelfs.shared.layout import SUM, SUMMED
from modelfs.shared.shelf import Area


class Moot(Exception):
    """What was to be uploaded has left the cache, or may no longer be published."""


class Rotten(Exception):
    """The cache's own file no longer matches its digest."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob


class Copy:
    """A source. Ranges must start on a block, and a stream is read a block at a time at most."""

    seekable = True

    def __init__(self, area: Area, digest: Digest, info: ObjectInfo, sums: bytes) -> None:
        self.area = area
        self.mark = digest, info.version, xxhash.xxh3_64_digest(sums)
        self.patience: float | None = area.shelf.patience  # seconds for a block
        self.size = digest.size
        self.sums = sums
        self._source = area.store.source(*area.at(layout.content(digest)), info)

    def locate(self, *, afresh: bool = False) -> None:
        """It has just been found."""

    def open(self, start: int, end: int, seek: bool) -> Stream:
        return _Checked(self, self._source.open(start, end, True))

    def release(self, stream: Stream, healthy: bool) -> None:
        assert isinstance(stream, _Checked)
        self._source.release(stream.inner, healthy)

    def close(self) -> None:
        self._source.close()


class _Checked:
    def __init__(self, copy: Copy, inner: Stream) -> None:
        self.inner = inner
        self.position = inner.position
        self._copy = copy
        self._hasher = xxhash.xxh3_64()
        self._spent = 0.0

    def readinto(self, buffer: memoryview) -> int:
        done = self._read_within_block(buffer)
        while done < len(buffer) and self.position % SUMMED == 0:
            done += self._read_within_block(buffer[done:])
        return done

    def _read_within_block(self, buffer: memoryview) -> int:
        copy, began, at = self._copy, time.monotonic(), self.position // SUMMED * SUM
        size = self.inner.readinto(buffer[: SUMMED - self.position % SUMMED])
        self._hasher.update(buffer[:size])
        self._spent += time.monotonic() - began
        if self.inner.position % SUMMED == 0 or self.inner.position == copy.size:
            if self._hasher.digest() != copy.sums[at : at + SUM]:
                raise Corrupt("a block does not match its checksum")
            self._hasher.reset()
            self._spent = 0
        elif copy.patience and self._spent > copy.patience:
            raise Unavailable("the store sends too slowly", "check it and the network")
        self.position += size
        return size

    def abort(self) -> None:
        self.inner.abort()


def find(digest: Digest, area: Area) -> Copy | None:
    sums, _ = area.read(layout.sums(digest), layout.Sums)
    if not sums or len(sums.blocks) != -(-digest.size // SUMMED) * SUM:
        return None
    try:
        info = area.store.stat(*area.at(layout.content(digest)))
    except NotFound:
        return None
    copy = Copy(area, digest, info, sums.blocks)
    return copy if info.size == digest.size and not area.is_condemned(copy.mark) else None


def upload(blob: Blob, area: Area) -> None:
    """Put a verified file there, unless a good copy is."""
    digest = blob.digest
    if find(digest, area):
        return
    with _open(blob) as file:
        summing = _Summing(blob, file)
        try:
            area.store.put(
                *area.at(layout.content(digest)), io.BufferedReader(summing), digest.size
            )
        except Exception:
            if blob.discarded:  # a store's client may have put it in its own words
                raise Moot from None
            if summing.rotten:
                raise Rotten(blob) from None
            raise
    area.write(layout.sums(digest), layout.Sums(bytes(summing.sums)))
    # A copy that was damaged only on its way here has the same version again.
    version = area.store.stat(*area.at(layout.content(digest))).version
    area.pardon((digest, version, xxhash.xxh3_64_digest(summing.sums)))


def _open(blob: Blob) -> io.FileIO:
    """A file that has just been verified is renamed once, when it is durable."""
    for _ in range(2):
        try:
            return blob.open()
        except FileNotFoundError:
            time.sleep(0.1)
    raise Moot


class _Summing(io.RawIOBase):
    """Stops when the file is evicted, so that an upload keeps no space from the limit.

    It withholds the end of a file that has rotted, whose sums would vouch for wrong bytes.
    """

    def __init__(self, blob: Blob, file: io.FileIO) -> None:
        self.sums = bytearray()
        self.rotten = False
        self._whole = blob.digest.hasher()
        self._blob = blob
        self._file = file
        self._position = 0
        self._hasher = xxhash.xxh3_64()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        left = self._blob.digest.size - self._position
        view = memoryview(buffer)[: min(left, SUMMED - self._position % SUMMED)]
        if not view:
            return 0
        if self._blob.discarded:
            raise Moot
        size = self._file.readinto(view) or 0
        self._whole.update(view[:size])
        if not size or (size == left and not self._blob.digest.matches(self._whole)):
            self.rotten = True
            raise Rotten(self._blob)
        self._hasher.update(view[:size])
        self._position += size
        if size == left or self._position % SUMMED == 0:
            self.sums += self._hasher.digest()
            self._hasher.reset()
        return size
