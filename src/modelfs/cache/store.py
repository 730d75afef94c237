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
from modelfs.cache.folder import furnish, names, sync
from modelfs.cache.index import Index
from modelfs.cache.unsaved import Unsaved
from modelfs.digest import PATTERN, Digest
from modelfs.journal import Journal, Notes

_PARTIAL = re.compile(rf"({PATTERN.pattern})\.[0-9a-f]{{16}}", re.ASCII)


class Store:
    def __init__(self, folder: Path, index: Index, journal: Journal) -> None:
        self.folder = folder
        self.blobs: dict[Digest, Blob] = {}
        self.used = 0
        self.on_discard: Callable[[Blob], None] = lambda _: None  # an unchecked or bad one
        self._condemned: Notes[str, bool] = journal.notes("condemned", bool)
        self.condemned = set(map(Digest, self._condemned.read()))  # a copy has failed a check
        self.on_remove: Callable[[Digest], None] = lambda _: None
        self._unwritten = 0
        self._index = index
        self._whole, self._partial = f"{folder}/blobs", f"{folder}/partial"
        self._syncs = trio.CapacityLimiter(8)
        self._closer = ThreadPoolExecutor(1, "evict")
        self._closing: dict[Blob, int] = {}  # deleted, with bytes that the disk is yet to get back
        self._undeleted: set[str] = set()  # paths of bad files on a disk that was read-only
        self._unsaved = Unsaved(journal)
        self._load_whole()
        self._load_partial()

    def _load_whole(self) -> None:
        found, prefix = list(filter(PATTERN.fullmatch, names(self._whole))), f"{self._whole}/"
        digests = list(map(Digest, found))
        costs = [disk_cost(int(name.rpartition("-")[2])) for name in found]
        blobs = map(Blob, digests, map(prefix.__add__, found), costs, strict=True)
        self.blobs.update(zip(digests, blobs, strict=True))
        self.used = sum(costs)
        for digest in self.condemned & self.blobs.keys():
            self.blobs[digest].replaces_bad = True

    def _load_partial(self) -> None:
        unsaved = self._unsaved.blocks
        saved = dict(self._index.read("SELECT name, blocks FROM partials"))
        found = sorted(names(self._partial), key=lambda name: name not in unsaved)
        for match in filter(None, map(_PARTIAL.fullmatch, found)):
            name, digest, path = match[0], Digest(match[1]), f"{self._partial}/{match[0]}"
            status, count = os.stat(path), block_count(digest.size)
            wanted = digest not in self.blobs and (name in saved or name in unsaved)
            if not wanted or status.st_size != digest.size:
                self._delete(path)
                continue
            have, blocks = saved.pop(name, b""), unsaved.pop(name, ())
            if self._unsaved.is_checked(name):
                self._register_unpublished(digest, path)
                continue
            if len(have) != count or 0 not in have or not {0, 1}.issuperset(have):
                have = bytes(count)
            blob = Blob.partial(digest, path, have)
            for block in blocks:
                if 0 <= block < count and not blob.claimed[block]:
                    blob.claimed[block] = 1
                    blob.add(block)
            self._register(blob, disk_cost(status.st_blocks * 512))
        for name in (*saved, *unsaved):
            self._forget_partial(name)

    def complete(self, digest: Digest | None) -> Blob | None:
        """The blob, if all of it is there and checked."""
        blob = self.blobs.get(digest) if digest else None
        return blob if blob and blob.verified else None

    def intact(self, digest: Digest) -> Blob | None:
        """The blob, unless somebody has deleted or cut its file, in which case it is dropped."""
        if blob := self.blobs.get(digest):
            with suppress(FileNotFoundError):
                if os.stat(blob.path).st_size == digest.size:
                    return blob
            if not blob.verified:
                self.on_discard(blob)
            self._delete(blob.path)
            self._forget(blob)
        return None

    def condemn(self, blob: Blob) -> None:
        """Drop a file that failed a check. Handles that read through the daemon fail from now."""
        self.condemned.add(blob.digest)
        self._condemned.put(str(blob.digest), True)
        self.on_discard(blob)
        self._delete(blob.path)
        self._forget(blob)
        blob.verified = False

    def draft(self, digest: Digest) -> str:
        """A new path for a file that is on its way in. The next start deletes what is left."""
        self._tidy()
        return f"{self._partial}/{digest}.{secrets.token_hex(8)}"

    def begin(self, digest: Digest) -> Blob:
        path = self.draft(digest)
        with open(path, "xb") as file:
            file.truncate(digest.size)
        blob = Blob.partial(digest, path, bytes(block_count(digest.size)))
        self._register(blob, disk_cost(0))
        return blob

    def adopt(self, digest: Digest, file: Path) -> None:
        """Take in a file that was made in the cache folder. It is durable once it is saved."""
        os.rename(file, path := self.draft(digest))
        self._unsaved.note_checked(self._register_unpublished(digest, path))

    def publish(self, digest: Digest, draft: Path) -> None:
        """Take in a draft that is checked and synced."""
        os.rename(draft, path := f"{self._whole}/{digest}")
        self._register(Blob(digest, path), disk_cost(digest.size))

    def discard(self, draft: Path) -> None:
        """Delete a draft, if it is still one. Freeing a large file takes seconds."""
        with suppress(FileNotFoundError):
            descriptor = os.open(draft, os.O_PATH)
            self._delete(str(draft))
            self._closer.submit(os.close, descriptor)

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
        self._unsaved.note_block(blob, block)
        blob.add(block)
        self._expect(blob, -blob.length(block))

    def approve(self, blob: Blob) -> None:
        """Its digest has matched. From here on it may be passed through, and mapped unseen."""
        self._unsaved.note_checked(blob)
        blob.verified = True

    async def save(self, blob: Blob) -> None:
        """Make what the blob has durable, and publish it if verified. One call at a time."""
        verified, have, unsaved = blob.verified, bytes(blob.have), blob.unsaved
        await trio.to_thread.run_sync(sync, blob.path, limiter=self._syncs, abandon_on_cancel=True)
        blob.unsaved -= unsaved
        if blob.discarded:
            return
        name = os.path.basename(blob.path)
        if verified:
            self._tidy()
            os.rename(blob.path, target := f"{self._whole}/{blob.digest}")
            blob.path, blob.published = target, True
            self._forget_partial(name)
        elif 0 in have:
            self._index.write("INSERT OR REPLACE INTO partials VALUES (?, ?)", name, have)

    async def save_all(self) -> None:
        self._delete_again()
        for blob in [blob for blob in self.blobs.values() if not blob.published]:
            if blob.unsaved or blob.verified:
                await self.save(blob)

    async def sync_names(self) -> None:
        self._tidy()
        await trio.to_thread.run_sync(sync, self._whole, abandon_on_cancel=True)

    def remove(self, blob: Blob) -> None:
        if blob.discarded:
            return
        if not blob.verified:
            self.on_discard(blob)
        with suppress(FileNotFoundError):
            # Freeing a large file takes seconds, and falls to whoever closes it last.
            mode = os.O_PATH if blob.verified else os.O_WRONLY
            descriptor = os.open(blob.path, mode) if len(self._closing) < 64 else None
            try:
                os.unlink(blob.path)
            finally:
                if descriptor is not None:
                    self._closing[blob] = blob.charged - blob.unwritten
                    self._closer.submit(self._close, blob, descriptor)
        self._forget(blob)

    async def freed(self) -> None:
        """Return once the disk has the space of every removed file back."""
        await trio.to_thread.run_sync(self._closer.submit(int).result, abandon_on_cancel=True)

    def overhead(self) -> int:
        """What the folder holds besides content."""
        total = self._index.size()
        for path in (self._whole, self._partial):
            with suppress(FileNotFoundError):
                total += os.stat(path).st_size
        return total

    def disk(self) -> tuple[int, int]:
        """The disk's size, and what will be free once pending writes and removals are done."""
        try:
            stat = os.statvfs(self.folder)
        except FileNotFoundError:
            furnish(self.folder)
            stat = os.statvfs(self.folder)
        free = stat.f_bavail * stat.f_frsize - self._unwritten + sum(self._closing.copy().values())
        return stat.f_blocks * stat.f_frsize, free

    def _close(self, blob: Blob, descriptor: int) -> None:
        with suppress(OSError):  # a stalled request may have an unchecked copy open for long
            if not blob.verified:
                os.ftruncate(descriptor, 0)
        os.close(descriptor)
        self._closing.pop(blob, None)

    def _tidy(self) -> None:
        """Call before a new name is made."""
        self._delete_again()
        if not (os.path.isdir(self._whole) and os.path.isdir(self._partial)):
            furnish(self.folder)

    def _delete(self, path: str) -> None:
        """For a file that must not be used, even where it cannot be deleted yet."""
        try:
            Path(path).unlink(missing_ok=True)
        except OSError:
            self._undeleted.add(path)

    def _delete_again(self) -> None:
        paths, self._undeleted = self._undeleted, set()
        for path in paths:
            self._delete(path)

    def _forget(self, blob: Blob) -> None:
        blob.discarded = True
        del self.blobs[blob.digest]
        self._charge(blob, -blob.charged)
        self._expect(blob, -blob.unwritten)
        if not blob.published:
            self._forget_partial(os.path.basename(blob.path))
        self.on_remove(blob.digest)

    def _register(self, blob: Blob, cost: int) -> None:
        self.blobs[blob.digest] = blob
        blob.replaces_bad = blob.digest in self.condemned
        self._charge(blob, min(cost, disk_cost(blob.digest.size)))

    def _register_unpublished(self, digest: Digest, path: str) -> Blob:
        blob = Blob(digest, path)
        blob.published = False
        self._register(blob, disk_cost(digest.size))
        return blob

    def _charge(self, blob: Blob, size: int) -> None:
        blob.charged += size
        self.used += size

    def _expect(self, blob: Blob, size: int) -> None:
        blob.unwritten += size
        self._unwritten += size

    def _forget_partial(self, name: str) -> None:
        self._unsaved.forget(name)
        self._index.write("DELETE FROM partials WHERE name = ?", name)
