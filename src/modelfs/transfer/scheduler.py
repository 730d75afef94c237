"""The host's one scheduler: shares the connections among downloads, most urgent first."""

import heapq
import math
import time
from collections.abc import Callable, Iterable

import trio

from modelfs.cache import Cache
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.errors import Unavailable, as_error
from modelfs.journal import Notes
from modelfs.origins.protocol import Changed, RangeIgnored
from modelfs.telemetry import hooks
from modelfs.transfer import plan
from modelfs.transfer.download import SMALL, Download, Rank, RemoteFile
from modelfs.transfer.filler import Filler
from modelfs.transfer.job import Job
from modelfs.transfer.meter import Meter
from modelfs.transfer.route import Route
from modelfs.transfer.throttle import Throttle

MAX_JOBS = 128  # each has a thread and a buffer
MAX_BACKGROUND = 512  # files
_TICK = 0.1
_RATE_A_CONNECTION = 8_000_000  # under a cap, more connections would only slow each range down


class Scheduler:
    def __init__(self, cache: Cache, config: Config, nursery: trio.Nursery) -> None:
        self.cache = cache
        self.config = config
        self.downloads: dict[Digest, Download] = {}
        self._news = trio.Event()
        self._changed: set[Download] = set()
        self.filler = Filler(cache, nursery, self.poke)
        self._nursery = nursery
        self.throttle = Throttle(config.bandwidth)
        self.route: Callable[[Download], Route] = lambda _: Route()
        self._connections = config.connections
        if config.bandwidth:
            self._connections = min(config.connections, 1 + config.bandwidth // _RATE_A_CONNECTION)
        self._most = max(MAX_JOBS, 2 * self._connections)
        self._threads = trio.CapacityLimiter(self._most)
        self._running = 0
        self._meter = Meter()
        # By digest, the entry and path of each file that is filled whether or not anybody reads.
        self.background: Notes[str, tuple[str, str]] = cache.journal.notes("fills", tuple[str, str])

    def download(self, file: RemoteFile) -> Download:
        """The one download of this content, whichever repo or revision asks for it."""
        download = self.downloads.get(file.digest)
        if download is None:
            download = self.downloads[file.digest] = Download(file)
            download.route = self.route(download)
        elif download.error and download.file.entry != file.entry:
            download.route.close()
            download.file, download.origin = file, file.source()
            download.route = self.route(download)
        self.poke(download)
        return download

    def anticipate(self, files: Iterable[RemoteFile], *, whole: bool = True) -> None:
        """Fetch files that nobody has opened yet, or their first blocks, with what is left of
        the link and the limit."""
        for file in files:
            missing = file.digest.size and not self.cache.store.complete(file.digest)
            if missing and len(self.downloads) < MAX_BACKGROUND:
                self.cache.entries.link(file.entry, file.digest)
                download = self.download(file)
                download.background |= whole or file.digest.size <= SMALL
                download.header = True

    def poke(self, download: Download) -> None:
        """Say that something about this download has changed."""
        self._changed.add(download)
        self._news.set()

    async def run(self) -> None:
        next_round = 0.0
        while True:
            with trio.move_on_at(next_round if self.downloads else math.inf):
                await self._news.wait()
            self._news = trio.Event()
            changed, self._changed = self._changed, set()
            if trio.current_time() >= next_round:  # for arrivals, stalls and retries
                changed, next_round = set(self.downloads.values()), trio.current_time() + _TICK
            for download in changed:
                if self.downloads.get(download.file.digest) is download:
                    self._guard(download, self._tend, download)
            self._start_jobs()
            if rate := self._meter.note(self.filler.fetched, self._running >= self._connections):
                self.cache.budget.link_rate = rate

    def _guard[*Ts](self, download: Download, step: Callable[[*Ts], None], *arguments: *Ts) -> None:
        """A fault in one download is that download's alone."""
        try:
            step(*arguments)
        except Exception as error:
            download.failed(as_error(error))

    def _tend(self, download: Download) -> None:
        """Take in what has arrived, cut stalled requests, and retire what is done or unwanted."""
        attempt, file = download.attempt, download.file
        evicted = attempt is not None and attempt.blob.discarded
        for job in download.jobs:
            self.filler.land(download, job)
            job.cut_if_stalled(self.config.stall_timeout)
            if job.blob.discarded:
                job.abort()
        if download.users:
            if evicted or not download.file.digest.size:
                self.filler.begin(download)
        elif evicted or self._is_unwanted(download):
            download.background = download.header = False
        if not download.background or (attempt and attempt.blob.published):
            self.background.drop(str(file.digest))
        elif file.digest not in self.background:
            self.background.put(str(file.digest), (file.entry, file.path))
        if download.jobs or not attempt:
            idle = not download.jobs
        else:
            self.filler.advance(download, save=True)
            idle = not (attempt.hashing or attempt.saving)
        done = attempt is not None and attempt.blob.published
        if (
            idle
            and not download.users
            and (done or not (download.background or download.lacks_header))
        ):
            del self.downloads[download.file.digest]
            download.route.close()
            download.origin.close()
            if attempt:
                attempt.file.close()
            self.cache.entries.tidy(download.file.digest)

    def _is_unwanted(self, download: Download) -> bool:
        """Whether to give up a download that nobody waits for."""
        if download.file.digest not in self.cache.entries.owners:
            return True
        if isinstance(download.error, Unavailable):
            return time.monotonic() - download.moved > self.config.read_timeout
        return download.error is not None

    def _start_jobs(self) -> None:
        queue: list[tuple[Rank, int, int, Download]] = []
        link_rate = self.cache.budget.link_rate
        turn = plan.requests_a_file(self._connections, link_rate)

        def enqueue(order: int, download: Download) -> bool:
            # Readers share the link evenly; the rest go in turn, so that whole files come early.
            if self._has_slot(download) and (rank := download.rank()) is not None:
                share = len(download.jobs) // (1 if rank <= Rank.OPEN else turn)
                heapq.heappush(queue, (rank, share, order, download))
                return True
            return False

        unfinished = [download for download in self.downloads.values() if download.free]
        slots = self._connections - self._running
        for order, download in enumerate(unfinished):
            if download.users or not download.background:
                enqueue(order, download)
            elif slots > 0:  # siblings go in turn, so later ones need no look
                slots -= enqueue(order, download)
        remaining = sum(other.free for other in unfinished if other.filling) if queue else 0
        while queue and self._running < self._most:
            rank, _, order, download = heapq.heappop(queue)
            if rank != Rank.WAITED and self._running >= self._connections:
                return
            if self._has_slot(download) and download.rank() is not None:
                free = download.free
                size = plan.range_size(remaining, self._connections, link_rate)
                self._guard(download, self._start, download, size)
                remaining -= free - download.free if download.filling else 0
                enqueue(order, download)

    def _has_slot(self, download: Download) -> bool:
        """Waiting readers may go past the number of connections, so stalls elsewhere pass by."""
        if self._running < self._connections:
            return True
        return bool(download.waiting) and (
            self._running < 2 * self._connections or not download.jobs
        )

    def _start(self, download: Download, size: int) -> None:
        if download.file.digest not in self.cache.entries.owners:  # evicted a moment ago
            download.background = download.header = False
            return
        attempt = self.filler.begin(download)
        if not attempt.free:
            return
        if not download.route.admit():
            self._running += 1  # so that a host claims no more files than it can work on
            return self._nursery.start_soon(self._consult, download, download.route)
        blocks = download.next_range(attempt, size, busy=2 * self._running >= self._connections)
        # Nothing is evicted until the origin has shown that it will send this file.
        sample = not download.proven and self.cache.budget.would_evict(attempt.blob, blocks)
        if sample:
            blocks = range(0)
        elif blocks:
            self.cache.entries.touch(download.file.entry)
            self.cache.budget.claim(attempt.blob, blocks)
        attempt.take(blocks)
        source, pace = download.source, download.pace
        job = Job(source, attempt.blob, attempt.file, blocks, sample=sample, pace=pace)
        if not download.jobs and not download.error:
            download.moved = job.started
        download.jobs.add(job)
        self._running += 1
        self._nursery.start_soon(self._run, download, job)

    async def _consult(self, download: Download, route: Route) -> None:
        try:
            await route.consult()
        except Exception as error:
            download.failed(as_error(error))
        self._running -= 1
        self.poke(download)

    async def _run(self, download: Download, job: Job) -> None:
        token = trio.lowlevel.current_trio_token()

        def on_block(block: int) -> None:
            """Waking the loop costs more than a block's copying, so most wait for its round."""
            if block in download.waiting:
                token.run_sync_soon(self.poke, download)

        try:
            try:
                await job.run(self.throttle, on_block, self._threads)
            finally:
                if not self._nursery.cancel_scope.cancel_called:
                    self.filler.land(download, job)
            download.pace = job.pace
            if job.sample:
                download.proven = True
            elif not job.blocks:
                download.located = True
                download.progressed()
                download.wake_all()
        except RangeIgnored:
            pass
        except Exception as cause:
            error = as_error(cause)
            if not job.blob.discarded and not download.route.absorbs(job.source, error):
                hooks.fetch_failed(error)
                download.failed(error, final=isinstance(error, Changed))
        if download.attempt and download.attempt.blob is job.blob:
            download.attempt.give_back(job.blocks[job.landed :])
        download.jobs.remove(job)
        self._running -= 1
        self.poke(download)
