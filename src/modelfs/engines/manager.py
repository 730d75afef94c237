"""Sees that each engine is built once, however many ask for it."""

import logging
import os
import time
from contextlib import ExitStack

import trio

from modelfs.cache import Cache
from modelfs.cache.blob import Blob
from modelfs.cache.catalog import Revision
from modelfs.config import Config
from modelfs.engines.build import Builder
from modelfs.engines.planner import Models, Planner
from modelfs.engines.registry import Engine, Registry
from modelfs.engines.spec import MANIFEST
from modelfs.engines.staging import clear_leftovers
from modelfs.engines.toolbox import Toolbox, tail
from modelfs.errors import Corrupt, ModelfsError, NoSpace, as_error
from modelfs.flights import Flights
from modelfs.recent import Recent

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 3600
_REMEMBER_OBSTACLE = 3  # seconds


class Engines:
    def __init__(
        self, cache: Cache, config: Config, models: Models, toolbox: Toolbox, nursery: trio.Nursery
    ) -> None:
        clear_leftovers(cache)
        self.registry = Registry(cache)
        self.planner = Planner(cache, config, self.registry, models, toolbox)
        self._cache = cache
        self._config = config
        self._models = models
        self._builder = Builder(cache, self.registry, toolbox)
        self._builds = Flights[Revision](nursery)
        self._saves = Flights[None](nursery)
        self._slots = trio.CapacityLimiter(config.builds)
        self._obstacles = Recent[str, ModelfsError]()
        self._just_tried = Recent[str, bool]()
        for engine in self.registry.engines.values():
            self.drop_if_used_up(engine, 0)

    def built(self, engine: Engine) -> Revision | None:
        self.drop_if_used_up(engine, max(self._config.branch_hold, 1))
        return self.registry.built(engine)

    def drop_if_used_up(self, engine: Engine, idle: float) -> None:
        """What a recipe that is not reusable built serves one load."""
        recipe, entry = self._config.recipes.get(engine.spec.recipe), self.registry.entry(engine)
        if recipe and not recipe.reusable and entry and time.time() - entry.last_used >= idle:
            self.registry.evict(engine)

    def failure(self, engine: Engine) -> ModelfsError | None:
        """Why the last build failed, if it did."""
        state = engine.state
        if not state.failure or engine.activity:
            return None
        ending = tail(self.registry.log(engine), 8)
        again = time.strftime("%H:%M:%S", time.localtime(state.retry_at))
        return ModelfsError(
            f"{state.failure}; its log ends: {ending}" if ending else state.failure,
            f"see modelfs engine log; a read after {again}, or modelfs engine build, tries again",
        )

    def obstacle(self, engine: Engine) -> ModelfsError | None:
        """What kept the last build from starting, such as an input that cannot be fetched."""
        return self._obstacles.get(engine.spec.hash)

    async def check_tools(self, engine: Engine) -> None:
        stages = [engine]
        while stages[-1].spec.upstream:
            if self.built(upstream := self.planner.upstream(stages[-1])):
                break
            stages.append(upstream)
        await self.planner.require_same_tools(engine, stages)

    async def ensure(self, engine: Engine) -> Revision:
        """The engine's files, built if need be. The build goes on if the caller leaves."""
        if revision := self.built(engine):
            return revision
        if time.time() < engine.state.retry_at and (failure := self.failure(engine)):
            raise failure
        obstacle = self.obstacle(engine)
        if obstacle and not engine.activity and self._just_tried.get(engine.spec.hash):
            raise obstacle.with_traceback(None)
        return await self.build(engine)

    async def build(self, engine: Engine) -> Revision:
        """Build it now, or join its build. A copy that is there stays until this succeeds."""
        if not engine.activity:
            engine.activity = "queued"
        return await self._builds.join(engine, lambda: self._attempt(engine)).result()

    async def save(self, revision: Revision) -> None:
        """Return once the engine would survive a power cut."""
        await self._saves.join(revision, lambda: self._save(revision)).result()

    async def _attempt(self, engine: Engine) -> Revision:
        try:
            await self.check_tools(engine)
            checked = time.monotonic()
            self._surplus(engine)
            with ExitStack() as holding:
                inputs = await self._hold_inputs(engine, holding)
                async with self._slots:
                    if time.monotonic() - checked > 1:
                        await self.check_tools(engine)
                    revision = await self._run(engine, engine.spec.recipe, inputs)
        except ModelfsError as error:
            self._obstacles.put(engine.spec.hash, error, _LONGEST_BACKOFF)
            self._just_tried.put(engine.spec.hash, engine.activity is not None, _REMEMBER_OBSTACLE)
            raise
        finally:
            engine.activity = None
        self._saves.join(revision, lambda: self._save(revision))
        return revision

    async def _run(self, engine: Engine, recipe: str, inputs: dict[str, Blob]) -> Revision:
        def make_way() -> None:
            for other in self._surplus(engine):
                log.info("evicted %s, to keep within max_engines", other.path)
                self.registry.evict(other)

        state, before = engine.state, (engine.state.failure, engine.state.failures)
        log.info("building %s: %s of %s", engine.path, recipe, engine.spec.repo)
        engine.activity = "building"
        engine.log.clear()
        state.failures += 1
        self._note_failure(engine, "the daemon died during the build")  # unless we say otherwise
        try:
            revision = await self._builder.build(
                engine, self._config.recipes[recipe], inputs, make_way
            )
        except Exception as error:
            self._note_failure(engine, as_error(error).cause)
            engine.activity = None
            failure = self.failure(engine) or as_error(error)
            log.warning("%s: %s", engine.path, failure)
            raise failure from None
        except BaseException:  # the daemon is stopping
            state.failure, state.failures, state.retry_at = *before, 0
            self.registry.save(engine)
            raise
        log.info("built %s in %.1f s", engine.path, state.seconds)
        self._obstacles.drop(engine.spec.hash)
        state.failures = 0
        self._note_failure(engine, None)
        return revision

    def _note_failure(self, engine: Engine, cause: str | None) -> None:
        state, first = engine.state, self._config.build_backoff
        delay = min(first * 2 ** min(state.failures - 1, 16), max(first, _LONGEST_BACKOFF))
        state.failure, state.retry_at = cause, time.time() + delay if cause else 0
        self.registry.save(engine)
        self.registry.save_log(engine)

    async def _hold_inputs(self, engine: Engine, holding: ExitStack) -> dict[str, Blob]:
        spec, cache = engine.spec, self._cache
        if spec.upstream:
            revision = await self.ensure(self.planner.upstream(engine))
            files = {f.path: f.digest for f in cache.catalog.listing(revision).files if f.digest}
            cache.budget.admit(files.values())
            del files[MANIFEST]  # it says more than the hash covers
            for digest in files.values():
                hold = cache.entries.hold(revision.key, digest, engine.path, os.getpid())
                holding.callback(cache.entries.release, hold)
        else:
            files = await self._models.fetch(spec.repo, spec.commit, list(spec.inputs), holding)
            if files != spec.inputs:
                raise Corrupt(f"the Hub now lists other content for commit {spec.commit}")
        return {path: cache.store.blobs[digest] for path, digest in files.items()}

    def _surplus(self, new: Engine) -> list[Engine]:
        """The engines that must go for this one to stay within the cap on their number."""
        if not (cap := self._config.max_engines):
            return []
        self._cache.mapped.sweep()
        others = (engine for engine in self.registry.engines.values() if engine is not new)
        cached = {e: engine for engine in others if (e := self.registry.entry(engine))}
        idle = [entry for entry in cached if not entry.holds and not entry.pinned]
        if (excess := max(0, len(cached) + 1 - cap)) > len(idle):
            raise NoSpace(
                f"max_engines is {cap}, and that many are open or pinned",
                "raise it, or close or unpin an engine",
            )
        return [cached[entry] for entry in self._cache.budget.first_to_go(idle)[:excess]]

    async def _save(self, revision: Revision) -> None:
        cache = self._cache
        for file in cache.catalog.listing(revision).files:
            blob = cache.store.blobs.get(file.digest) if file.digest else None
            if blob and not blob.published:
                try:
                    await cache.store.save(blob)
                except OSError:
                    cache.store.remove(blob)
                    raise
        await cache.store.sync_names()
        await cache.index.flush()
