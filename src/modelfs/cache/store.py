"""The content files in the cache folder, and the space that they take.

Write order, so that a power cut never turns a hole into zeros:

- A partial file's blocks are synced before the index lists them. Each attempt has a new name,
  so a row that outlives its file describes no other.
- A file enters `blobs/` by rename, after its digest has matched and its data is synced. That
  folder is the record of what is complete.
"""

import os
import re
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import trio

from modelfs.cache.blob import Blob, block_count, disk_cost
from modelfs.cache.folder import sync
from modelfs.cache.index import Index
from modelfs.digest import PATTERN, Digest

_PARTIAL = re.compile(rf"({PATTERN.pattern})\.[0-9a-f]{{16}}", re.ASCII)


class Store:
    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self.blobs: dict[Digest, Blob] = {}
        self.used = 0
        self.on_discard: Callable[[Blob], None] = lambda _: None  # of one that is unchecked
        self._unwritten = 0
        self._index = index
        self._whole, self._partial = f"{folder}/blobs", f"{folder}/partial"
        self._syncs = trio.CapacityLimiter(8)
        self._closer = ThreadPoolExecutor(1, "evict")
        self._closing: dict[Blob, int] = {}  # deleted, with bytes that the disk is yet to get back
        self._load()

    def _load(self) -> None:
        for name in filter(PATTERN.fullmatch, os.listdir(self._whole)):
            digest = Digest(name)
            self._register(Blob(digest, f"{self._whole}/{name}"), disk_cost(digest.size))
        saved = dict(self._index.read("SELECT name, blocks FROM partials"))
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(self._partial))):
            digest, path = Digest(match[1]), f"{self._partial}/{match[0]}"
            if match[0] in saved and digest not in self.blobs:
                blob = Blob(digest, path, saved.pop(match[0]))
                self._register(blob, disk_cost(os.stat(path).st_blocks * 512))
            else:
                os.unlink(path)
        for name in saved:
            self._forget_partial(name)

    def intact(self, digest: Digest) -> Blob | None:
        """The blob, unless somebody has deleted or cut its file, in which case it is dropped."""
        if blob := self.blobs.get(digest):
            with suppress(FileNotFoundError):
                if os.stat(blob.path).st_size == digest.size:
                    return blob
            self.remove(blob)
        return None

    def begin(self, digest: Digest) -> Blob:
        path = self._new_name(digest)
        with open(path, "xb") as file:
            file.truncate(digest.size)
        blob = Blob(digest, path, bytes(block_count(digest.size)))
        self._register(blob, disk_cost(0))
        return blob

    def adopt(self, digest: Digest, file: Path) -> None:
        """Take in a file that was made in the cache folder. It is durable once it is saved."""
        os.rename(file, path := self._new_name(digest))
        blob = Blob(digest, path)
        blob.published = False
        self._register(blob, disk_cost(digest.size))

    def price(self, blob: Blob, blocks: range) -> int:
        """How much `used` grows when these blocks are claimed."""
        new = sum(blob.length(block) for block in blocks if not blob.claimed[block])
        return min(disk_cost(new), disk_cost(blob.digest.size) - blob.charged) if new else 0

    def claim(self, blob: Blob, blocks: range) -> None:
        self._charge(blob, self.price(blob, blocks))
        for block in blocks:
            if not blob.claimed[block]:
                blob.claimed[block] = 1
                self._expect(blob, blob.length(block))

    def land(self, blob: Blob, block: int) -> None:
        blob.add(block)
        self._expect(blob, -blob.length(block))

    async def save(self, blob: Blob) -> None:
        """Make what the blob has durable, and publish it if verified. One call at a time."""
        verified, have, unsaved = blob.verified, bytes(blob.have), blob.unsaved
        await trio.to_thread.run_sync(sync, blob.path, limiter=self._syncs, abandon_on_cancel=True)
        blob.unsaved -= unsaved
        if blob.discarded:
            return
        name = os.path.basename(blob.path)
        if verified:
            os.rename(blob.path, target := f"{self._whole}/{blob.digest}")
            blob.path, blob.published = target, True
            self._forget_partial(name)
        elif 0 in have:
            self._index.write("INSERT OR REPLACE INTO partials VALUES (?, ?)", name, have)

    async def save_all(self) -> None:
        for blob in [blob for blob in self.blobs.values() if not blob.published]:
            if blob.unsaved or blob.verified:
                await self.save(blob)

    async def sync_names(self) -> None:
        await trio.to_thread.run_sync(sync, self._whole, abandon_on_cancel=True)

    def remove(self, blob: Blob) -> None:
        if blob.discarded:
            return
        if not blob.verified:
            self.on_discard(blob)
        with suppress(FileNotFoundError):
            # Freeing a large file takes seconds, and falls to whoever closes it last.
            descriptor = os.open(blob.path, os.O_PATH) if len(self._closing) < 64 else None
            try:
                os.unlink(blob.path)
            finally:
                if descriptor is not None:
                    self._closing[blob] = blob.charged - blob.unwritten
                    self._closer.submit(self._close, blob, descriptor)
        blob.discarded = True
        del self.blobs[blob.digest]
        self._charge(blob, -blob.charged)
        self._expect(blob, -blob.unwritten)
        if not blob.published:
            self._forget_partial(os.path.basename(blob.path))

    async def freed(self) -> None:
        """Return once the disk has the space of every removed file back."""
        await trio.to_thread.run_sync(self._closer.submit(int).result, abandon_on_cancel=True)

    def overhead(self) -> int:
        """What the folder holds besides content."""
        return self._index.size() + os.stat(self._whole).st_size + os.stat(self._partial).st_size

    def disk(self) -> tuple[int, int]:
        """The disk's size, and what will be free once pending writes and removals are done."""
        stat = os.statvfs(self.folder)
        free = stat.f_bavail * stat.f_frsize - self._unwritten + sum(self._closing.copy().values())
        return stat.f_blocks * stat.f_frsize, free

    def _close(self, blob: Blob, descriptor: int) -> None:
        os.close(descriptor)
        self._closing.pop(blob, None)

    def _new_name(self, digest: Digest) -> str:
        return f"{self._partial}/{digest}.{secrets.token_hex(8)}"

    def _register(self, blob: Blob, cost: int) -> None:
        self.blobs[blob.digest] = blob
        self._charge(blob, min(cost, disk_cost(blob.digest.size)))

    def _charge(self, blob: Blob, size: int) -> None:
        blob.charged += size
        self.used += size

    def _expect(self, blob: Blob, size: int) -> None:
        blob.unwritten += size
        self._unwritten += size

    def _forget_partial(self, name: str) -> None:
        self._index.write("DELETE FROM partials WHERE name = ?", name)
