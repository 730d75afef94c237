"""One user's hold on one file: an open handle, or a prefetch."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import trio

from modelfs.cache.blob import Blob
from modelfs.errors import ModelfsError, Unavailable
from modelfs.origins.retry import Patience
from modelfs.telemetry import hooks
from modelfs.transfer import plan
from modelfs.transfer.download import SMALL, Download, Need, RemoteFile
from modelfs.transfer.scheduler import Scheduler

_FILES_AT_ONCE = 32
# Seconds: a file that is due this soon is waited for, but no longer than that.
_DUE_SOON, _LINGER = 0.35, 1


class Reader:
    """The caller has had the file admitted by the budget, with no await since."""

    def __init__(
        self,
        scheduler: Scheduler,
        file: RemoteFile,
        pid: int,
        siblings: Callable[[], Iterable[RemoteFile]] = tuple,
    ) -> None:
        self.file = file
        self.closed = False
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._siblings = siblings
        self._download: Download | None = None
        self._hold = self._cache.entries.hold(file.entry, file.digest, file.path, pid)

    @property
    def blob(self) -> Blob | None:
        return self._cache.store.blobs.get(self.file.digest)

    @property
    def loading(self) -> bool:
        """Whether the whole file is on its way, so that further reads tell nothing new."""
        return self._download is not None and self._download.loading

    async def open(self) -> None:
        """Wait until reads can be expected to work: for access, or for a small file's check."""
        if self.is_verified():
            return
        download, config = self._join(), self._scheduler.config
        if self.file.digest.size <= SMALL or config.verify_first:
            await self._wait(Need.WHOLE, self.is_verified, config.open_timeout)
            return
        await self._wait(
            Need.ACCESS, lambda: download.located or self.is_verified(), config.open_timeout
        )
        if self._is_due_soon(download):
            with trio.move_on_after(_LINGER), suppress(ModelfsError):
                await self._wait(Need.WHOLE, self.is_verified, config.open_timeout)

    async def fetch(self, need: Need) -> None:
        """Wait until the file is checked, or also durable, sitting out the origin's faults."""
        ready = self._is_saved if need == Need.SAVED else self.is_verified
        if not ready():
            await self._wait(need, ready, self._scheduler.config.read_timeout)

    async def read(self, blocks: range, abandoned: Callable[[], bool]) -> Blob | None:
        """A blob in which these blocks may be read, or None once `abandoned` says so."""
        self._cache.store.intact(self.file.digest)
        download = self._join()
        self._note_read(download, blocks)
        config = self._scheduler.config
        patience = Patience(config.read_timeout, config.read_timeout)
        with download.needing(blocks), hooks.waiting("read"):
            self._scheduler.poke(download)
            while not abandoned():
                blob = self.blob
                if blob and blob.has(blocks):
                    return blob
                missing = blob.have.find(0, blocks.start) if blob else blocks.start
                # A failed read is a SIGBUS under mmap, so it sits out any error that may pass.
                await download.wait(missing, patience, ModelfsError)
        return None

    def close(self) -> None:
        self.closed = True
        if self._download:
            self._download.users -= 1
            self._scheduler.poke(self._download)
        self._cache.entries.release(self._hold)

    def is_verified(self) -> bool:
        return self._cache.store.complete(self.file.digest) is not None

    def _is_saved(self) -> bool:
        return (blob := self.blob) is not None and blob.published

    def _is_due_soon(self, download: Download) -> bool:
        """Opened when complete, a file is passed through: half the work, and half the memory."""
        if not download.background or download.blocks_read or download.loading or download.error:
            return False
        missing = self.file.digest.size - (download.blob.present if download.blob else 0)
        return missing <= self._cache.budget.link_rate * _DUE_SOON

    def _join(self) -> Download:
        if not self._download:
            self._download = self._scheduler.download(self.file)
            self._download.users += 1
            self._download.try_again()
        return self._download

    async def _wait(self, need: Need, ready: Callable[[], bool], seconds: float) -> None:
        download, patience = self._join(), Patience(seconds, self._scheduler.config.read_timeout)
        with download.needing([need]):
            self._scheduler.poke(download)
            while not ready():
                await download.wait(need, patience, Unavailable)

    def _note_read(self, download: Download, blocks: range) -> None:
        if download.loading:
            download.background = True
            return
        download.blocks_read.update(blocks)
        download.last_read = blocks.start
        if len(download.blocks_read) >= plan.real_reading(download.blocks):
            download.loading = download.background = True
            self._scheduler.anticipate(self._siblings())


async def fetch_all(readers: list[Reader], need: Need) -> None:
    # Find out soon whether the origin will serve at all; from then on, sit out its faults.
    if missing := [reader for reader in readers if not reader.is_verified()]:
        await missing[0].open()
    queue, failure = iter(readers), None

    async def work() -> None:
        nonlocal failure
        for reader in queue:
            try:
                await reader.fetch(need)
            except ModelfsError as error:
                failure = type(error)(f"{reader.file.path}: {error.cause}", error.remedy)
                nursery.cancel_scope.cancel()
                return

    async with trio.open_nursery() as nursery:
        for _ in range(_FILES_AT_ONCE):
            nursery.start_soon(work)
    if failure:
        raise failure
