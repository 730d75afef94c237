"""Takes an engine from the shared tier, or builds it for the whole fleet."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from modelfs.cache.catalog import Revision
from modelfs.cache.entries import Hold
from modelfs.config import Config
from modelfs.engines.build import Builder
from modelfs.engines.registry import Engine, Registry
from modelfs.engines.spec import MANIFEST
from modelfs.errors import Busy, Corrupt, ModelfsError, NoSpace, NotFound
from modelfs.listing import Listing
from modelfs.shared import engines as stored
from modelfs.shared import layout
from modelfs.shared.lease import Lease, poll_interval
from modelfs.shared.shelf import Shelf
from modelfs.shared.tier import Tier

log = logging.getLogger(__name__)

Made = tuple[Revision, Hold]


class Sharing:
    def __init__(self, tier: Tier, config: Config, registry: Registry, builder: Builder) -> None:
        self._tier = tier
        self._config = config
        self._registry = registry
        self._builder = builder
        self._making: set[Engine] = set()  # a sweep must not get ahead of their offer
        tier.publisher.outputs_of = self._outputs

    async def obtain(
        self, engine: Engine, build: Callable[[], Awaitable[Made]], afresh: bool
    ) -> Made:
        if not (shelf := self._tier.shelves.current) or not self._is_shared(engine):
            return await build()
        area = shelf.area(engine.state.restricted)
        lease = Lease(area, layout.lease(engine.spec.hash), self._tier.nursery)
        self._making.add(engine)
        try:
            if not afresh and (made := await self._await_turn(engine, shelf, lease)):
                lease.release()
                return made
            made = await build()
        except BaseException:
            lease.release()
            raise
        finally:
            self._making.remove(engine)
        self._tier.publisher.offer_engine(made[0], lease, replace=afresh)
        return made

    async def _await_turn(self, engine: Engine, shelf: Shelf, lease: Lease) -> Made | None:
        """The tier's copy, or None once it falls to this host to build one."""
        began, config = time.monotonic(), self._config
        longest = config.recipes[engine.spec.recipe].timeout + config.read_timeout
        try:
            if made := await self._take(engine, shelf):
                return made
            while not await lease.take() and (waited := time.monotonic() - began) < longest:
                await trio.sleep(poll_interval(waited, urgent=True))
            return await self._take(engine, shelf)
        except NoSpace, Busy:
            raise
        except ModelfsError as error:
            shelf.complain(error)
            return None

    async def _take(self, engine: Engine, shelf: Shelf) -> Made | None:
        spec, state = engine.spec, engine.state
        built = await shelf.search(state.restricted, partial(stored.find, spec.hash))
        if not built:
            return None
        fetch = partial(stored.fetch, built, self._tier.scheduler.throttle, self._config)
        try:
            made = await self._builder.take(engine, built, fetch)
        except (Corrupt, NotFound) as error:
            built.area.condemn(built.mark, error)
            return None
        log.info("took %s from the shared tier", engine.path)
        state.failure, state.failures, state.retry_at = None, 0, 0
        engine.log.clear()
        engine.write_log(b"taken from the shared tier\n")
        self._registry.save(engine)
        self._registry.save_log(engine)
        return made

    def _is_shared(self, engine: Engine) -> bool:
        recipe = self._config.recipes.get(engine.spec.recipe)
        return recipe is not None and recipe.reusable

    def _outputs(self, revision: Revision, listing: Listing) -> Listing | None:
        engine = self._registry.engines.get(revision.engine or "")
        if not engine or engine in self._making or not self._is_shared(engine):
            return None
        return Listing(file for file in listing.files if file.path != MANIFEST)
