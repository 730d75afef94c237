"""Turns a download's arriving blocks into a checked, durable file in the cache."""

import logging
from collections.abc import Callable

import trio

from modelfs.cache import Cache
from modelfs.errors import Corrupt, ModelfsError, as_error
from modelfs.telemetry import hooks
from modelfs.transfer.attempt import Attempt
from modelfs.transfer.download import SMALL, Download, Need
from modelfs.transfer.job import Job

log = logging.getLogger(__name__)

SAVE_EVERY = 32  # blocks
MAX_MISMATCHES = 2


class Filler:
    def __init__(
        self, cache: Cache, nursery: trio.Nursery, changed: Callable[[Download], None]
    ) -> None:
        self.fetched = 0
        self._cache = cache
        self._nursery = nursery
        self._changed = changed

    def begin(self, download: Download) -> Attempt:
        """The download's attempt: the one under way, one that was left on disk, or a new one."""
        store, file = self._cache.store, download.file
        blob = store.intact(file.digest)
        if not download.attempt or download.attempt.blob.discarded:
            download.attempt = None
            download.attempt = Attempt(blob or store.begin(file.digest))
            download.wake_all()
            self.advance(download)
        return download.attempt

    def land(self, download: Download, job: Job) -> None:
        """Take in the blocks that the job's thread has written since the last call."""
        if not (blocks := job.blocks[job.landed : job.written]):
            return
        job.landed += len(blocks)
        download.proven = True
        file, size = download.file, sum(map(job.blob.length, blocks))
        self.fetched += size
        hooks.landed(file.entry, file.digest, file.path, size, job.started)
        if not job.blob.discarded:
            for block in blocks:
                self._cache.store.land(job.blob, block)
            download.progressed(*blocks)
            self.advance(download)

    def advance(self, download: Download, *, save: bool = False) -> None:
        """Start hashing and saving if there is enough to do, or `save` says so."""
        attempt = download.attempt
        if not attempt or attempt.blob.discarded or attempt.blob.published:
            return
        blob = attempt.blob
        to_hash = not blob.missing or (download.filling and attempt.is_behind)
        if to_hash and not blob.verified and not attempt.hashing:
            attempt.hashing = True
            self._nursery.start_soon(self._hash, download, attempt)
        due = blob.unsaved >= (1 if save else SAVE_EVERY) and blob.digest.size > SMALL
        if (due or blob.verified) and not attempt.saving:
            attempt.saving = True
            self._nursery.start_soon(self._save, download, attempt)

    async def _hash(self, download: Download, attempt: Attempt) -> None:
        blob = attempt.blob
        try:
            while attempt.is_behind and not blob.discarded:
                await attempt.hash_more()
            if not blob.missing and not blob.discarded:
                self._judge(download, attempt)
        except Exception as error:
            self._start_over(download, attempt, as_error(error))
        attempt.hashing = False
        self._changed(download)

    def _judge(self, download: Download, attempt: Attempt) -> None:
        if not attempt.matches():
            download.route.mismatched()
            raise Corrupt(
                "the bytes from the origin do not match the file's digest",
                "open it again; if this repeats, check the mirror or proxy",
            )
        self._cache.store.approve(attempt.blob)
        download.route.verified()
        download.progressed()
        download.wake_all()
        self.advance(download)

    async def _save(self, download: Download, attempt: Attempt) -> None:
        try:
            await self._cache.store.save(attempt.blob)
        except Exception as error:
            self._start_over(download, attempt, as_error(error))
        attempt.saving = False
        if attempt.blob.published:
            download.progressed(Need.SAVED)
        self.advance(download)
        self._changed(download)

    def _start_over(self, download: Download, attempt: Attempt, error: ModelfsError) -> None:
        if attempt.blob.discarded:
            return
        log.warning("%s: %s", download.file.path, error.cause)
        hooks.fetch_failed(error)
        download.mismatches += 1
        try:
            self._cache.store.remove(attempt.blob)
        except OSError as cause:
            return download.failed(as_error(cause), final=True)
        self._cache.entries.reweigh(download.file.digest)
        download.attempt = None
        for job in download.jobs:
            job.abort()
        if download.mismatches >= MAX_MISMATCHES:
            download.failed(error, final=True)
        download.wake_all()
