"""Wires the tier's parts into the daemon. With no `[shared]`, each is a straight way through."""

from contextlib import suppress
from functools import partial

import trio

from modelfs.cache.catalog import Revision
from modelfs.errors import ModelfsError
from modelfs.origins.hub import Hub
from modelfs.recent import Recent
from modelfs.shared import copies, layout
from modelfs.shared.directory import Directory
from modelfs.shared.peeks import Peeks
from modelfs.shared.publisher import Publisher, is_from_hub
from modelfs.shared.route import SharedRoute, Surroundings
from modelfs.shared.shelf import Area, Shelves
from modelfs.transfer.download import Download, RemoteFile
from modelfs.transfer.route import Route
from modelfs.transfer.scheduler import Scheduler

_ROUND = 1  # seconds


class Tier:
    def __init__(self, hub: Hub, scheduler: Scheduler, nursery: trio.Nursery) -> None:
        self.scheduler = scheduler
        self.nursery = nursery
        self.shelves = Shelves(scheduler.config)
        self.directory = Directory(hub, self.shelves, scheduler.cache.catalog, nursery)
        self.publisher = Publisher(scheduler.cache, self.shelves, self.directory, nursery)
        self._gate = hub.gate
        self._peeks = Recent[str, Peeks]()
        scheduler.route = self._route
        nursery.start_soon(self._run)

    async def holds(self, file: RemoteFile) -> bool:
        if (shelf := self.shelves.current) and (revision := self._revision(file)):
            with suppress(ModelfsError):
                find = partial(copies.find, file.digest)
                return await shelf.search(revision.restricted, find) is not None
        return False

    def _revision(self, file: RemoteFile) -> Revision | None:
        revision = self.scheduler.cache.catalog.revisions.get(file.entry)
        return revision if revision and is_from_hub(revision) else None

    def _route(self, download: Download) -> Route:
        if not ((shelf := self.shelves.current) and (revision := self._revision(download.file))):
            return Route()
        around = Surroundings(
            shelf=shelf,
            nursery=self.nursery,
            offline=self._gate.offline,
            longest_wait=self.scheduler.config.read_timeout,
            peeks=self._peeks_of(shelf.area(revision.restricted), revision),
            publish=partial(self.publisher.offer_file, revision, download.file.digest),
        )
        return SharedRoute(download, revision, around)

    def _peeks_of(self, area: Area, revision: Revision) -> Peeks:
        if not (peeks := self._peeks.get(revision.key)) or peeks.area is not area:
            peeks = Peeks(area, layout.scout(revision.repo, revision.commit), self.nursery)
            self._peeks.put(revision.key, peeks, float("inf"))
        return peeks

    async def _run(self) -> None:
        known = None
        while True:
            # The first call also loads the store's client, which no reader should wait for.
            if (shelf := self.shelves.current) and (shelf.outage or shelf is not known):
                await shelf.recover()
            known = shelf
            self.publisher.sweep()
            await trio.sleep(_ROUND)
