"""Uploads in the background: at once what others may be waiting for, and then all that is cached.

The queue is bounded, and the cache itself is its overflow: a sweep finds what is left to do, also
after a restart or a reload.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from modelfs import names
from modelfs.cache import Cache
from modelfs.cache.blob import Blob
from modelfs.cache.catalog import Revision
from modelfs.cache.entries import Entry
from modelfs.digest import Digest
from modelfs.errors import as_error
from modelfs.listing import Listing
from modelfs.shared import copies, engines, pointers
from modelfs.shared.directory import Directory
from modelfs.shared.layout import Pointer
from modelfs.shared.lease import Lease
from modelfs.shared.shelf import Area, Shelf, Shelves

log = logging.getLogger(__name__)

MAX_QUEUED = 1024
_LONGEST_PAUSE = 30  # seconds
_OBJECTS = f"/{names.STORES}/"

Upload = Callable[[Area], None]


def is_from_hub(revision: Revision) -> bool:
    return names.is_repo_id(revision.repo) and names.is_commit(revision.commit)


@dataclass
class _Progress:
    """Of one cache entry, in one area."""

    area: Area
    queued: set[Hashable] = field(default_factory=set)
    done: set[Hashable] = field(default_factory=set)
    swept: object = None  # the entry's state at the last sweep that left nothing out
    named: object = None  # what the names were last published for
    files: int = 0  # how many are in the tier


class Publisher:
    def __init__(
        self, cache: Cache, shelves: Shelves, directory: Directory, nursery: trio.Nursery
    ) -> None:
        # The part of an engine's files to publish, or None for an engine that is not shared.
        self.outputs_of: Callable[[Revision, Listing], Listing | None] = lambda *_: None
        self._cache = cache
        self._shelves = shelves
        self._directory = directory
        self._nursery = nursery
        self._progress: dict[str, _Progress] = {}
        self._queued = 0
        self._fresh = trio.CapacityLimiter(4)
        self._backlog = trio.CapacityLimiter(2)

    def uploading(self) -> int:
        self.sweep()
        return self._queued

    def offer_file(self, revision: Revision, digest: Digest, lease: Lease) -> None:
        """The lease ends with the first try."""
        self._offer(revision, digest, self._file_upload(digest), lease)

    def offer_engine(self, revision: Revision, lease: Lease, replace: bool) -> None:
        self._offer(revision, "engine", self._engine_upload(revision, replace), lease)

    def sweep(self) -> None:
        shelf, entries = self._shelves.current, self._cache.entries.by_key
        self._progress = {key: p for key, p in self._progress.items() if key in entries}
        if not shelf or not shelf.settings.publish:
            return
        for entry in reversed(entries.values()):
            if entry.key.startswith(_OBJECTS):  # never published, and there may be millions
                continue
            revision = self._cache.catalog.revisions.get(entry.key)
            if revision and (progress := self._progress_of(shelf, revision)):
                refs = {ref: ref.checked for ref in revision.refs}
                state = entry.last_used, len(entry.files), progress.files, refs
                if state != progress.swept and self._sweep(entry, revision, progress):
                    progress.swept = state

    def _sweep(self, entry: Entry, revision: Revision, progress: _Progress) -> bool:
        """Whether all that the entry has for now is published."""
        if is_from_hub(revision):
            for digest in entry.files:
                if digest not in progress.done and not self._is_full():
                    self._queue(revision, progress, digest, self._file_upload(digest))
            # Names come after what they lead to.
            if progress.files and not progress.queued and not self._is_full():
                named = self._names(revision)
                task = progress.files, frozenset(named.items())
                if task != progress.named:
                    progress.named = task
                    self._queue(revision, progress, "names", self._names_upload(revision, named))
        elif revision.engine and "engine" not in progress.done:
            self._queue(revision, progress, "engine", self._engine_upload(revision, False))
        return not progress.queued and not self._is_full()

    def _progress_of(self, shelf: Shelf, revision: Revision) -> _Progress | None:
        """An import is this host's own: the Hub does not vouch for its name or its listing."""
        if revision.imported or not (area := shelf.area(revision.restricted)).writable:
            return None
        progress = self._progress.get(revision.key)
        if not progress or progress.area is not area:
            progress = self._progress[revision.key] = _Progress(area)
        return progress

    def _names(self, revision: Revision) -> dict[tuple[str, str], float]:
        found: dict[tuple[str, str], float] = {}
        for name in {revision.repo.lower(), *(ref.name for ref in revision.refs)}:
            found |= {(name, ""): 0.0, (name, revision.commit): 0.0}
        for ref in revision.refs:
            commit, seen = self._directory.confirmed.get((ref.name, ref.rev)) or ("", 0)
            found[ref.name, ref.rev] = seen if commit == revision.commit else 0
        return found

    def _file_upload(self, digest: Digest) -> Upload | None:
        blob = self._cache.store.complete(digest)
        shared = digest.size and digest.startswith(pointers.HUB_KINDS)
        return partial(copies.upload, blob) if blob and shared else None

    def _names_upload(
        self, revision: Revision, named: dict[tuple[str, str], float]
    ) -> Upload | None:
        if (listing := self._cache.catalog.listing(revision)).masked:
            return None
        target = Pointer(revision.repo, revision.commit, max(0, revision.modified), 0)
        return partial(pointers.publish, target, listing, named)

    def _engine_upload(self, revision: Revision, replace: bool) -> Upload | None:
        cache = self._cache
        outputs = self.outputs_of(revision, cache.catalog.listing(revision))
        entry = cache.entries.by_key.get(revision.key)
        if not (outputs and entry and revision.engine):
            return None
        digests = {file.digest for file in outputs.files if file.digest}
        if not digests <= cache.store.blobs.keys():
            return None
        blobs, seconds = [cache.store.blobs[digest] for digest in digests], entry.seconds or 0
        return partial(engines.upload, revision.engine, outputs, blobs, seconds, replace)

    def _is_full(self) -> bool:
        """Half of the queue is kept for what is fresh."""
        return self._queued >= MAX_QUEUED // 2

    def _offer(
        self, revision: Revision, task: Hashable, upload: Upload | None, lease: Lease
    ) -> None:
        shelf = self._shelves.current
        if progress := self._progress_of(shelf, revision) if shelf else None:
            progress.done.discard(task)
            progress.swept = None
        if not (progress and self._queue(revision, progress, task, upload, lease)):
            lease.release()

    def _queue(
        self,
        revision: Revision,
        progress: _Progress,
        task: Hashable,
        upload: Upload | None,
        lease: Lease | None = None,
    ) -> bool:
        full = self._queued >= MAX_QUEUED if lease else self._is_full()
        if not upload or full or (task in progress.queued and not lease):
            return False
        progress.queued.add(task)
        self._queued += 1
        self._nursery.start_soon(self._persist, revision, progress, task, upload, lease)
        return True

    async def _persist(
        self,
        revision: Revision,
        progress: _Progress,
        task: Hashable,
        upload: Upload,
        lease: Lease | None,
    ) -> None:
        pause, area = 1, progress.area
        while self._progress.get(revision.key) is progress:
            try:
                lane = self._fresh if lease else self._backlog
                with nullcontext() if task == "names" else self._evicted_last(revision):
                    await self._upload(revision, area, upload, lane)
            except copies.Moot:
                break
            except copies.Rotten as found:
                self._drop(found.blob)
                break
            except Exception as error:
                area.shelf.complain(as_error(error))
            else:
                progress.done.add(task)
                progress.files += isinstance(task, Digest)
                break
            finally:
                if lease:
                    lease.release()
            await trio.sleep(pause)
            lease, pause = None, min(2 * pause, _LONGEST_PAUSE)
        if lease:
            lease.release()
        progress.queued.discard(task)
        self._queued -= 1

    def _drop(self, blob: Blob) -> None:
        if not blob.discarded:
            log.warning("dropped the corrupt file %s from the cache", blob.digest)
            with suppress(OSError):  # on a read-only disk
                self._cache.store.condemn(blob)

    async def _upload(
        self, revision: Revision, area: Area, upload: Upload, lane: trio.CapacityLimiter
    ) -> None:
        async with lane:
            # The repo may have been closed, or the config changed, during the wait.
            shelf = self._shelves.current
            if not shelf or shelf.area(revision.restricted) is not area:
                raise copies.Moot
            await trio.to_thread.run_sync(upload, area, abandon_on_cancel=True)

    @contextmanager
    def _evicted_last(self, revision: Revision) -> Iterator[None]:
        uploading = self._cache.budget.uploading
        uploading[revision.key] += 1
        try:
            yield
        finally:
            uploading[revision.key] -= 1
            if not uploading[revision.key]:
                del uploading[revision.key]
