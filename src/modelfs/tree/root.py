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
from modelfs.shared.tier import Tier
from modelfs.transfer.reader import Reader
from modelfs.transfer.scheduler import Scheduler
from modelfs.tree.branches import Branches
from modelfs.tree.engines import EngineTree
from modelfs.tree.failures import Failures
from modelfs.tree.files import Files
from modelfs.tree.hub import HubView
from modelfs.tree.imports import Imports
from modelfs.tree.inputs import Inputs
from modelfs.tree.models import Models
from modelfs.tree.objects import Objects
from modelfs.tree.place import FOREVER, Page, Place, TreePath, View
from modelfs.tree.policy import Policy
from modelfs.tree.resolver import Resolver
from modelfs.tree.store_privacy import close_private_stores
from modelfs.tree.stores import Stores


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
        config = scheduler.config
        self.access = Access(config.group)
        self.failures = Failures()
        self.policy = policy = Policy(
            config, cache.catalog, lambda key: self.engines.registry.engines.get(key)
        )
        self.tier = tier = Tier(hub, scheduler, nursery)
        self.resolver = resolver = Resolver(hub, tier.directory, cache.catalog, policy, nursery)
        self.branches = Branches(resolver, cache, config, nursery)
        self.objects = Objects(cache, config, nursery)
        self.files = Files(hub, resolver, policy, self.objects, scheduler, tier)
        self.imports = Imports(hub, resolver, self.files, cache, config, nursery)
        inputs = Inputs(cache.catalog, resolver, self.objects, self.files)
        self.engines = Engines(cache, config, inputs, toolbox, tier, nursery)
        close_private_stores(config, cache.catalog, self.engines.registry)
        self.engine_tree = EngineTree(
            self.engines, resolver, self.branches, policy, self.access, config
        )
        self._stores = Stores(self.objects, self.files, self.access, config)
        self._views: dict[str, View] = {
            names.ENGINES: self.engine_tree,
            names.HUB: HubView(hub, cache.catalog, resolver, self.branches, policy, nursery),
            names.MODELS: Models(cache.catalog, resolver, self.branches),
            names.STORES: self._stores,
        }

    def listing(self, revision: Revision) -> Listing:
        return self.cache.catalog.listing(revision)

    def peek(self, path: TreePath) -> Place | None:
        """This and the next three are as in `View`, for any path."""
        view = self._view(path) if path else None
        return view.peek(path) if view and path[1:] else Place(path, lease=FOREVER)

    async def lookup(self, path: TreePath, pid: int = 0) -> Place | None:
        place = self.peek(path)
        if revision := self._subject(place):
            self.policy.require(revision)  # before the origin is asked
            if revision.is_snapshot:
                await self.imports.freshen(revision)
                place = self.peek(path)
        found = await self._view(path).lookup(path, place, pid) if path[1:] else place
        if revision := self._subject(found):
            self.policy.require(revision)  # it may have told of a new name
        return found

    async def settle(self, path: TreePath, trusted: bool = True) -> Place:
        return await self._view(path).settle(path, trusted)

    async def children(self, path: TreePath, trusted: bool, cursor: object) -> Page:
        if not path:
            return Page.of(sorted(self._views))
        return await self._view(path).children(path, trusted, cursor)

    async def follow(self, path: TreePath, trusted: bool) -> Engine:
        """The engine that a link under by-name leads to."""
        return await self.engine_tree.follow(path, trusted)

    def is_restricted(self, place: Place) -> bool:
        """As of now: somebody may have been inside a store since before it turned private."""
        return place.restricted or self._stores.is_private(place.path)

    async def open(self, revision: Revision, item: int, pid: int) -> Reader | None:
        """None if the name now means other bytes: an engine's next build, or a new object."""
        self.policy.require(revision)
        file = self.listing(revision).items[item]
        if revision.object_path:
            return await self._stores.open(revision, item, pid)
        if not revision.engine:
            return await self.files.open(revision, file.path, pid)
        if reader := self.files.open_cached(revision, item, pid):
            return reader
        current = await self.engines.ensure(self.engine_tree.named(revision.engine))
        return self.files.open_built(current, file.digest, pid)

    def require(self, trusted: bool) -> None:
        self.access.require_reader(trusted)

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

    def number(self, revision: Revision, parts: TreePath) -> int:
        if (number := self.listing(revision).find(parts, ROOT)) is None:
            raise no_such_file()
        return number

    def _subject(self, place: Place | None) -> Revision | None:
        """The revision that a place is, or that it tells of, as a ref under hub/ does."""
        if place and place.rev and not place.revision:
            return self.resolver.known(place.name, place.rev)
        return place.revision if place else None

    def _view(self, path: TreePath) -> View:
        if view := self._views.get(path[0]):
            return view
        raise NotFound("the mount has no such folder", "models are in models/OWNER/NAME/REVISION")
