"""Leads a download to the tier's copy, or has one host of the fleet fetch the file for all.

A host that fills a file holds its lease until the upload ends, and the others wait.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import trio

from modelfs.cache.catalog import Revision
from modelfs.errors import Corrupt, ModelfsError
from modelfs.origins.protocol import Changed, Source
from modelfs.shared import copies, layout
from modelfs.shared.copies import Copy
from modelfs.shared.lease import Lease, poll_interval
from modelfs.shared.peeks import Peeks
from modelfs.shared.shelf import Shelf
from modelfs.transfer.download import Download
from modelfs.transfer.route import Route
from modelfs.units import KIB

_WORTH_A_LEASE = 64 * KIB
_LARGE = 1 << 30  # beside such a file, every host may as well fetch its first block
_LOOK_AGAIN = 1  # seconds
_SLOWEST_RIVAL = 5_000_000  # bytes a second


@dataclass(frozen=True)
class Surroundings:
    shelf: Shelf
    nursery: trio.Nursery
    offline: bool
    longest_wait: float
    peeks: Peeks
    publish: Callable[[Lease], None]


class SharedRoute(Route):
    copy: Copy | None

    def __init__(self, download: Download, revision: Revision, around: Surroundings) -> None:
        self._download = download
        self._revision = revision
        self._around = around
        self._shelf = around.shelf
        self._digest = download.file.digest
        area = self._shelf.area(revision.restricted)
        self._lease = Lease(area, layout.lease(self._digest), around.nursery)
        self._lease.alive = self._is_moving
        self._busy = False
        self._closed = False
        self._handed_over = False  # the lease, to the upload
        self._looked = False  # for a copy
        self._alone = False  # any request may go to the origin
        self._stranded = around.offline  # the origin is failing, so even a poor copy is good
        self._peek_until = 0.0
        self._one_request = False
        self._polled = 0.0
        self._rival_since: float | None = None
        self._used: Copy | None = None

    def is_waiting(self) -> bool:
        if self._busy or self._rival_since is None or self._one_request:
            return self._busy
        now, urgent = time.monotonic(), bool(self._download.waiting)
        return now < self._polled + poll_interval(now - self._rival_since, urgent)

    def admit(self) -> bool:
        download = self._download
        peek = time.monotonic() < self._peek_until and not download.filling
        clear = self._alone or self._one_request or peek or not download.located
        self._one_request = False
        self._busy = not (self.copy or (self._looked and clear))
        return not self._busy

    async def consult(self) -> None:
        try:
            if not self._looked:
                await self._look()
            if not (self.copy or self._alone) and self._download.located:
                await self._contend()
        except ModelfsError:
            if self._around.offline and not self._looked:
                raise
            self._looked, self._alone, self._rival_since = True, True, None
        finally:
            self._busy, self._polled = False, time.monotonic()
            if self._closed or self.copy:
                self._release()

    def absorbs(self, source: Source, error: ModelfsError) -> bool:
        if not isinstance(source, Copy):
            self._stranded, self._looked, self._alone = True, False, False
            if not self._download.proven:  # another host may have better luck
                self._lease.release()
            return False
        if source is not self.copy:
            return True
        self._leave(source)
        if isinstance(error, Corrupt):
            source.area.condemn(source.mark, error)
        elif not isinstance(error, Changed):
            error = self._shelf.note(error)
            self._looked = self._alone = not self._around.offline
            if self._around.offline:
                self._download.failed(error)
        return True

    def mismatched(self) -> None:
        if self._used:
            self._used.area.condemn(self._used.mark, Corrupt("a file does not match its digest"))
            self._leave(self._used)
            self._used = None

    def verified(self) -> None:
        self._lease.alive, self._handed_over = lambda: True, True
        self._around.publish(self._lease)

    def close(self) -> None:
        self._closed = True
        self._release()

    def _release(self) -> None:
        if not self._handed_over:
            self._lease.release()

    async def _look(self) -> None:
        find = partial(copies.find, self._digest)
        private, offline = self._revision.restricted, self._around.offline
        self.copy = await self._shelf.search(private, find, insist=offline)
        self._looked = True
        if self.copy:
            self._used, self._rival_since = self.copy, None
            self.copy.patience = None if self._stranded else self.copy.patience
            self._around.peeks.served()
            self._download.located = True
            self._download.wake_all()

    async def _contend(self) -> None:
        download, now = self._download, time.monotonic()
        filling, waited = download.filling, now - (self._rival_since or now)
        too_long = waited > self._around.longest_wait + self._digest.size / _SLOWEST_RIVAL
        if self._digest.size < _WORTH_A_LEASE or self._lease.is_held or too_long:
            self._alone, self._rival_since = True, None
            return
        if not filling and self._digest.size >= _LARGE and 0 in download.waiting:
            self._one_request = True
            return
        able, peeks = not (self._around.offline or download.error), self._around.peeks
        if not await self._lease.take(claim=able and filling):
            download.progressed()
            if download.waiting and not download.filling:
                self._one_request = peeks.is_due(download.waiting)
        elif not filling and not await peeks.is_clear(claim=able):
            await self._look()  # the scout may have filled it already
        else:
            # With an error, this is one more try at the origin. If it works, the lease is due.
            self._alone, self._one_request = filling and able, True
            self._rival_since, self._peek_until = None, now + _LOOK_AGAIN
            return await self._look()  # the last holder may have just finished
        self._rival_since = None if self.copy else self._rival_since or now

    def _leave(self, copy: Copy) -> None:
        self.copy, self._looked, self._alone = None, False, False
        for job in self._download.jobs:
            if job.source is copy:
                job.abort()

    def _is_moving(self) -> bool:
        """A download that waits for a connection is moving too."""
        download, now = self._download, time.monotonic()
        latest = max((job.moved for job in download.jobs), default=now)
        recent = now - latest < self._shelf.settings.lease / 2
        return download.filling and recent and not download.error
