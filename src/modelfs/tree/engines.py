"""What the paths under engines/ mean."""

import re
import time
from dataclasses import dataclass

from modelfs import names
from modelfs.access import Access
from modelfs.cache.catalog import Revision
from modelfs.config import Config
from modelfs.engines.manager import Engines
from modelfs.engines.registry import Engine
from modelfs.errors import BadInput, NotFound
from modelfs.recent import Recent
from modelfs.tree.branches import Branches
from modelfs.tree.models import Reading, readings
from modelfs.tree.place import FOREVER, LEASE, Page, Place, TreePath
from modelfs.tree.policy import Policy
from modelfs.tree.resolver import Resolver

BY_NAME = "by-name"
_RECHECK_TOOLS = 30  # seconds


@dataclass(frozen=True)
class Link:
    engine: Engine
    model: Revision
    made: float


def _model_of(path: TreePath) -> Reading | None:
    """The revision that a path below by-name/<recipe> names, if it goes as far as one."""
    found = readings(path[3:]) if path[:2] == (names.ENGINES, BY_NAME) and path[3:] else []
    return found[0] if found and found[0].rev is not None else None


def is_link(path: TreePath) -> bool:
    return _model_of(path) is not None


class EngineTree:
    def __init__(
        self,
        engines: Engines,
        resolver: Resolver,
        branches: Branches,
        policy: Policy,
        access: Access,
        config: Config,
    ) -> None:
        self._engines = engines
        self._registry = engines.registry
        self._resolver = resolver
        self._branches = branches
        self._policy = policy
        self._access = access
        self._config = config
        self._links = Recent[TreePath, Link]()

    def named(self, text: str, *, by_prefix: bool = False) -> Engine:
        if engine := self._registry.engines.get(text):
            return engine
        if by_prefix and re.fullmatch("[0-9a-f]{12,}", text):
            found = [e for key, e in self._registry.engines.items() if key.startswith(text)]
            if len(found) > 1:
                raise BadInput(f"{len(found)} engines begin with {text}", "give more digits")
            if found:
                return found[0]
        raise NotFound("the host knows no such engine", "get a path from modelfs engine add")

    def peek(self, path: TreePath) -> Place | None:
        """None for an engine that has to be built."""
        if path[1] != BY_NAME:
            revision = self._engines.built(self.named(path[1]))
            return Place(path, revision) if revision else None
        if path[2:] and path[2] not in self._engines.planner.recipes:
            known = ", ".join(sorted(self._engines.planner.recipes))
            raise NotFound("there is no such recipe", f"the recipes are {known}")
        if path[3:] and not readings(path[3:]):
            raise NotFound(
                "no repo or revision can have this name",
                "the path is engines/by-name/RECIPE/OWNER/NAME/REVISION",
            )
        link = is_link(path)
        return Place(path, link=link, lease=FOREVER if link else LEASE)

    async def lookup(self, path: TreePath, peeked: Place | None, pid: int) -> Place | None:
        return peeked

    async def settle(self, path: TreePath, trusted: bool) -> Place:
        engine = self.named(path[1])
        self._access.require_reader(trusted or not engine.state.restricted)
        self._policy.require_engine(engine)
        return Place(path, await self._engines.ensure(engine))

    async def follow(self, path: TreePath, trusted: bool) -> Engine:
        reading = _model_of(path)
        assert reading and reading.rev
        await self._branches.freshen(reading.name, reading.rev)
        model = await self._resolver.resolve(reading.name, reading.rev)
        self._access.require_reader(trusted or not model.restricted)
        self._policy.require(model)
        engine = await self._target(path, model)
        self._access.require_reader(trusted or not engine.state.restricted)
        return engine

    async def _target(self, path: TreePath, model: Revision) -> Engine:
        """Where a link leads. Like a branch, it holds still while its engine is in use."""
        link = self._links.get(path)
        if link and self._registry.engines.get(link.engine.spec.hash) is link.engine:
            fresh = link.model is model and time.time() - link.made < _RECHECK_TOOLS
            if fresh or self._registry.is_in_use(link.engine, self._config.branch_hold):
                return link.engine
        engine = await self._engines.planner.add(path[2], model, {})
        self._links.put(path, Link(engine, model, time.time()), float("inf"))
        return engine

    def forget_links(self) -> None:
        self._links.clear()

    async def children(self, path: TreePath, trusted: bool, cursor: object) -> Page:
        """Only what is built, so that crawlers start no build. No link: one may move any time."""
        if len(path) > 1:
            return Page.of(sorted(self._engines.planner.recipes) if len(path) == 2 else [])
        shown = (e for e in self._registry.engines.values() if trusted or not e.state.restricted)
        return Page.of([*sorted(e.spec.hash for e in shown if self._engines.built(e)), BY_NAME])
