"""One user's hold on one file: an open handle, or a prefetch."""

from collections.abc import Callable, Iterable

from modelfs.cache.blob import Blob, block_count
from modelfs.errors import Denied, NoSpace, Unavailable
from modelfs.origins.retry import Patience
from modelfs.transfer import plan
from modelfs.transfer.download import SMALL, Download, Need, RemoteFile
from modelfs.transfer.scheduler import Scheduler

# A failed read is a SIGBUS under mmap, so reads sit out whatever an operator could still mend.
_PASSING_FOR_READS = (Unavailable, Denied, NoSpace)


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
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._siblings = siblings
        self._download: Download | None = None
        self._hold = self._cache.entries.hold(file.entry, file.digest, file.path, pid)

    @property
    def blob(self) -> Blob | None:
        return self._cache.store.blobs.get(self.file.digest)

    @property
    def is_fetching(self) -> bool:
        """Whether it has had to do with the scheduler."""
        return self._download is not None

    @property
    def loading(self) -> bool:
        """Whether the whole file is on its way, so that further reads tell nothing new."""
        return self._download is not None and self._download.loading

    async def open(self) -> None:
        """Wait until reads can be expected to work: for access, or for a small file's check."""
        if self._is_verified():
            return
        download = self._join()
        if self.file.digest.size <= SMALL or self._scheduler.config.verify_first:
            await self._wait(Need.WHOLE, self._is_verified)
        else:
            await self._wait(Need.ACCESS, lambda: download.located or self._is_verified())

    async def fetch(self) -> None:
        """Wait until the file is checked and durable."""
        if not self._is_saved():
            await self._wait(Need.SAVED, self._is_saved)

    async def read(self, blocks: range, abandoned: Callable[[], bool]) -> Blob | None:
        """A blob in which these blocks may be read, or None once `abandoned` says so."""
        download = self._join()
        self._note_read(download, blocks)
        config = self._scheduler.config
        patience = Patience(config.read_timeout, config.read_timeout)
        with download.needing(blocks):
            self._scheduler.poke()
            while not abandoned():
                blob = self.blob
                if blob and blob.has(blocks):
                    return blob
                missing = blob.have.find(0, blocks.start) if blob else blocks.start
                await download.wait(missing, patience, _PASSING_FOR_READS)
        return None

    def close(self) -> None:
        if self._download:
            self._download.users -= 1
            self._scheduler.poke()
        self._cache.entries.release(self._hold)

    def _is_verified(self) -> bool:
        return (blob := self.blob) is not None and blob.verified

    def _is_saved(self) -> bool:
        return (blob := self.blob) is not None and blob.published

    def _join(self) -> Download:
        if not self._download:
            self._download = self._scheduler.download(self.file)
            self._download.users += 1
            self._download.try_again()
        return self._download

    async def _wait(self, need: Need, ready: Callable[[], bool]) -> None:
        download, config = self._join(), self._scheduler.config
        seconds = config.open_timeout if need != Need.SAVED else config.read_timeout
        patience = Patience(seconds, config.read_timeout)
        with download.needing([need]):
            self._scheduler.poke()
            while not ready():
                await download.wait(need, patience, (Unavailable,))

    def _note_read(self, download: Download, blocks: range) -> None:
        if download.loading:
            download.background = True
            return
        download.blocks_read.update(blocks)
        download.last_read = blocks.start
        if len(download.blocks_read) >= min(plan.REAL_READING, block_count(self.file.digest.size)):
            download.loading = download.background = True
            self._scheduler.anticipate(self._siblings())
