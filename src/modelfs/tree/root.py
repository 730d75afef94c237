"""The whole tree, as the filesystem and the commands see it."""

from dataclasses import dataclass

import trio

from modelfs import names
from modelfs.access import Access
from modelfs.cache.catalog import Revision
from modelfs.engines.manager import Engines
from modelfs.engines.registry import Engine
from modelfs.engines.toolbox import Toolbox
from modelfs.errors import NotFound
from modelfs.listing import ROOT, Listing
from modelfs.origins.hub import Hub
from modelfs.transfer.reader import Reader
from modelfs.transfer.scheduler import Scheduler
from modelfs.tree.branches import Branches
from modelfs.tree.engines import EngineTree
from modelfs.tree.failures import Failures
from modelfs.tree.files import Files
from modelfs.tree.models import Models
from modelfs.tree.place import Place, TreePath
from modelfs.tree.resolver import Resolver

_TOP = (names.ENGINES, names.MODELS)


def no_such_file() -> NotFound:
    return NotFound("the revision has no such file", "list its folder to see what it has")


@dataclass(frozen=True)
class Found:
    """Where a path ends: a place, and the components that are left below it."""

    place: Place
    rest: TreePath


class Tree:
    def __init__(
        self, hub: Hub, scheduler: Scheduler, toolbox: Toolbox, nursery: trio.Nursery
    ) -> None:
        self.hub = hub
        self.scheduler = scheduler
        self.cache = cache = scheduler.cache
        self.access = Access(scheduler.config.group)
        self.failures = Failures()
        self.resolver = resolver = Resolver(hub, cache.catalog, nursery)
        self.branches = Branches(resolver, cache, scheduler.config, nursery)
        self.files = Files(hub, resolver, scheduler)
        self._models = Models(cache.catalog, resolver)
        config = scheduler.config
        self.engines = Engines(cache, config, self.files, toolbox, nursery)
        self.engine_tree = EngineTree(self.engines, resolver, self.branches, config.branch_hold)

    def listing(self, revision: Revision) -> Listing:
        return self.cache.catalog.listing(revision)

    def peek(self, path: TreePath) -> Place | None:
        """The folder as it is now, with no wait. None if it must be asked for or built."""
        if not path or path[0] in _TOP:
            return self._side(path).peek(path) if path[1:] else Place(path)
        raise NotFound("the mount has no such folder", "models are in models/OWNER/NAME/REVISION")

    async def lookup(self, path: TreePath) -> Place | None:
        """As `peek`, but a branch that is due to move does so first. The wait is short."""
        place = self.peek(path)
        if place and place.revision:
            await self.branches.freshen(place.name, place.rev)
            return self.peek(path)
        return place

    async def settle(self, path: TreePath, trusted: bool = True) -> Place:
        if path[0] == names.ENGINES and self.engine_tree.named(path[1]).state.restricted:
            self.require(trusted)
        return self.peek(path) or await self._side(path).settle(path)

    async def follow(self, path: TreePath, trusted: bool) -> Engine:
        """The engine that a link under by-name leads to."""
        model = await self.engine_tree.model(path)
        self.require(trusted or not model.restricted)
        engine = await self.engine_tree.follow(path, model)
        self.require(trusted or not engine.state.restricted)
        return engine

    async def open(self, revision: Revision, item: int, pid: int) -> Reader | None:
        """None if the file is of an engine that has since been built again, with other bytes."""
        file = self.listing(revision).items[item]
        if not revision.engine:
            return await self.files.open(revision, file.path, pid)
        if reader := self.files.open_cached(revision, item, pid):
            return reader
        current = await self.engines.ensure(self.engine_tree.named(revision.engine))
        return self.files.open_built(current, file.digest, pid)

    def require(self, trusted: bool) -> None:
        if not trusted:
            raise self.access.refusal("read gated and private models, and their engines")

    async def walk(self, path: TreePath, *, local: bool = False) -> Found:
        """Follow a path as the kernel would. `local`: ask no origin, and move no branch."""
        place = Place(())
        for depth in range(1, len(path) + 1):
            if place.revision:
                return Found(place, path[depth - 1 :])
            if not local:
                place = await self.lookup(path[:depth]) or await self.settle(path[:depth])
            elif known := self.peek(path[:depth]):
                place = known
            else:
                raise NotFound("the host knows no such model", "see modelfs ls")
        return Found(place, ())

    def children(self, place: Place, trusted: bool) -> list[str]:
        if not place.path:
            return list(_TOP)
        return self._side(place.path).children(place.path, trusted)

    def number(self, revision: Revision, parts: TreePath) -> int:
        if (number := self.listing(revision).find(parts, ROOT)) is None:
            raise no_such_file()
        return number

    def _side(self, path: TreePath) -> Models | EngineTree:
        return self._models if path[0] == names.MODELS else self.engine_tree
