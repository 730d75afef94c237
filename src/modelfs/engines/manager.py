"""Sees that each engine is built once, however many ask for it."""

import hashlib
import logging
import os
import time
from contextlib import ExitStack, suppress
from functools import partial

import trio

from modelfs.cache import Cache
from modelfs.cache.blob import Blob
from modelfs.cache.catalog import Revision
from modelfs.cache.entries import Hold
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.engines.build import Builder
from modelfs.engines.cap import Cap
from modelfs.engines.planner import Models, Planner
from modelfs.engines.registry import Engine, Registry
from modelfs.engines.sharing import Sharing
from modelfs.engines.spec import MANIFEST
from modelfs.engines.staging import clear_leftovers
from modelfs.engines.toolbox import Toolbox, tail
from modelfs.errors import Corrupt, ModelfsError, NoSpace, as_error
from modelfs.flights import Flights
from modelfs.journal import Notes
from modelfs.recent import Recent
from modelfs.shared.tier import Tier
from modelfs.telemetry import hooks

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 3600
_REMEMBER_OBSTACLE = 3  # seconds
_FIRST_READER = 1  # seconds for which a new engine waits to be opened
_INPUT_TRIES = 3
_MOST_DEATHS = 5  # of the daemon, before a build is taken for their cause


class Engines:
    def __init__(
        self,
        cache: Cache,
        config: Config,
        models: Models,
        toolbox: Toolbox,
        tier: Tier,
        nursery: trio.Nursery,
    ) -> None:
        clear_leftovers(cache)
        self.registry = Registry(cache)
        self.cap = Cap(cache, self.registry, config)
        self.planner = Planner(cache, config, self.registry, models, toolbox)
        self._cache = cache
        self._config = config
        self._models = models
        self._nursery = nursery
        self._builder = Builder(cache, self.registry, toolbox)
        self._sharing = Sharing(tier, config, self.registry, self._builder)
        self._builds = Flights[Revision](nursery)
        self._saves = Flights[None](nursery)
        self._slots = trio.CapacityLimiter(config.builds)
        self._obstacles = Recent[str, ModelfsError]()
        self._just_tried = Recent[str, bool]()
        self._handing: dict[Engine, trio.Event] = {}
        self._starts: Notes[str, int] = cache.journal.notes("builds", int)
        self._deaths = self._starts.read()
        for engine in self.registry.engines.values():
            if engine.state.running:
                engine.state.running = False
                # Its readers still wait if the mount was kept, and then it starts again.
                if self._deaths.get(engine.spec.hash, _MOST_DEATHS) >= _MOST_DEATHS:
                    self._note_failure(engine, "the daemon died during the build")
                self.registry.save(engine)
            self.drop_if_used_up(engine, 0)
            if engine.spec.hash in self._deaths and (revision := self.registry.built(engine)):
                self._saves.join(revision, partial(self._save, revision))

    def built(self, engine: Engine) -> Revision | None:
        self.drop_if_used_up(engine, max(self._config.branch_hold, 1))
        return self.registry.built(engine)

    def drop_if_used_up(self, engine: Engine, idle: float) -> None:
        """What a recipe that is not reusable built serves one load."""
        if not self.is_reusable(engine) and not self.registry.is_in_use(engine, idle):
            with suppress(OSError):  # on a read-only disk
                self.registry.evict(engine)

    def is_reusable(self, engine: Engine) -> bool:
        recipe = self._config.recipes.get(engine.spec.recipe)
        return recipe is None or recipe.reusable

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
        """What was in the last build's way, such as an input that cannot be fetched, or no room."""
        return self._obstacles.get(engine.spec.hash)

    async def check_tools(self, engine: Engine) -> None:
        stages = [engine]
        while stages[-1].spec.upstream:
            if self.built(upstream := self.planner.upstream(stages[-1])):
                break
            stages.append(upstream)
        await self.planner.require_same_tools(engine, stages)

    async def ensure(self, engine: Engine, *, retry: bool = False) -> Revision:
        """The engine's files, built if need be. `retry` skips the back-off after a failure."""
        if revision := self.built(engine):
            return revision
        if not retry and not engine.activity:
            if time.time() < engine.state.retry_at and (failure := self.failure(engine)):
                raise failure
            if self._just_tried.get(engine.spec.hash) and (obstacle := self.obstacle(engine)):
                raise obstacle.with_traceback(None)
        return await self.build(engine, retry=retry, afresh=False)

    async def build(self, engine: Engine, *, retry: bool, afresh: bool = True) -> Revision:
        """Build it, or join its build, which goes on if the caller leaves.

        A copy that is there stays until this succeeds. `afresh` takes none from the shared tier,
        and replaces the one there.
        """
        engine.activity = engine.activity or "queued"
        attempt = partial(self._attempt, engine, retry, afresh)
        with hooks.waiting("build"):
            return await self._builds.join(engine, attempt).result()

    async def save(self, revision: Revision) -> None:
        """Return once the engine would survive a power cut."""
        await self._saves.join(revision, lambda: self._save(revision)).result()

    async def hand_over(self, engine: Engine) -> None:
        """End the hold that keeps a new engine for its first readers."""
        if (handed := self._handing.get(engine)) is not None:
            self._cache.entries.touch(engine.state.revision or "/")
            await handed.wait()

    async def _attempt(self, engine: Engine, retry: bool, afresh: bool) -> Revision:
        try:
            await self.check_tools(engine)
            checked = time.monotonic()
            for handed in list(self._handing.values()) if self._config.max_engines else ():
                await handed.wait()
            self.cap.require_place(engine)
            build = partial(self._build_here, engine, retry, checked)
            revision, hold = await self._sharing.obtain(engine, build, afresh)
            self._obstacles.drop(engine.spec.hash)
        except ModelfsError as error:
            if engine.activity:  # no builder has failed
                self._obstacles.put(engine.spec.hash, error, _LONGEST_BACKOFF)
                self._just_tried.put(engine.spec.hash, True, _REMEMBER_OBSTACLE)
            raise
        finally:
            engine.activity = None
        self._handing[engine] = handed = trio.Event()
        self._nursery.start_soon(self._keep_for_readers, engine, hold, handed)
        self._saves.join(revision, lambda: self._save(revision))
        self.cap.trim(spare=engine)
        return revision

    async def _build_here(
        self, engine: Engine, retry: bool, checked: float
    ) -> tuple[Revision, Hold]:
        for _ in range(_INPUT_TRIES):
            upstream = await self._ensure_upstream(engine, retry)
            # Inputs are held only in the slot, or a queue would crowd out the running build.
            async with self._slots:
                if upstream and not self.built(upstream):
                    continue
                with ExitStack() as holding:
                    inputs = await self._hold_inputs(engine, upstream, holding)
                    if engine.lacked and not retry:
                        self._cache.budget.require(engine.lacked)
                    if time.monotonic() - checked > 1:
                        await self.check_tools(engine)
                    return await self._run(engine, inputs)
        raise NoSpace("its input is evicted each time before its turn", "raise the limit")

    async def _run(self, engine: Engine, inputs: dict[str, Blob]) -> tuple[Revision, Hold]:
        state, spec = engine.state, engine.spec
        log.info("building %s: %s of %s", engine.path, spec.recipe, engine.source)
        engine.activity, state.running = "building", True
        self._starts.put(spec.hash, self._deaths.pop(spec.hash, 0) + 1)
        engine.started = time.monotonic()
        engine.log.clear()
        self._obstacles.drop(spec.hash)
        self._record(engine)
        try:
            built = await self._builder.build(engine, self._config.recipes[spec.recipe], inputs)
        except Exception as error:
            failure = as_error(error)
            hooks.built(spec.hash, 0, time.monotonic() - engine.started, failure)
            if not isinstance(failure, NoSpace):  # which is an obstacle, and earns no back-off
                engine.activity = None
                self._note_failure(engine, failure.cause)
                failure = self.failure(engine) or failure
            log.warning("%s: %s", engine.path, failure)
            raise failure from None
        else:
            log.info("built %s in %.1f s", engine.path, state.seconds)
            hooks.built(spec.hash, built[0].size, state.seconds or 0)
            state.failure, state.failures, state.retry_at = None, 0, 0
            return built
        finally:  # also when the daemon is stopping, which is no failure
            state.running = False
            self._record(engine)
            self._starts.put(spec.hash, 0)

    def _note_failure(self, engine: Engine, cause: str) -> None:
        state, first = engine.state, self._config.build_backoff
        delay = min(first * 2 ** min(state.failures, 16), max(first, _LONGEST_BACKOFF))
        state.failure, state.retry_at = cause, time.time() + delay
        state.failures += 1

    def _record(self, engine: Engine) -> None:
        self.registry.save(engine)
        self.registry.save_log(engine)

    async def _keep_for_readers(self, engine: Engine, hold: Hold, handed: trio.Event) -> None:
        published = hold.entry.last_used
        with trio.move_on_after(_FIRST_READER):
            while hold.entry.last_used == published:
                await trio.sleep(0.01)
        self._cache.entries.release(hold, touch=False)
        if self._handing.get(engine) is handed:
            del self._handing[engine]
        handed.set()

    async def _ensure_upstream(self, engine: Engine, retry: bool) -> Engine | None:
        if not engine.spec.upstream:
            return None
        upstream = self.planner.upstream(engine)
        try:
            await self.ensure(upstream, retry=retry)
        except ModelfsError as error:
            raise type(error)(f"its input {upstream.path}: {error.cause}", error.remedy) from None
        return upstream

    async def _hold_inputs(
        self, engine: Engine, upstream: Engine | None, holding: ExitStack
    ) -> dict[str, Blob]:
        spec, cache = engine.spec, self._cache
        if upstream and (revision := self.registry.built(upstream)):
            files = {f.path: f.digest for f in cache.catalog.listing(revision).files if f.digest}
            cache.budget.admit(files.values())
            hold = cache.entries.hold(revision.key, files[MANIFEST], upstream.path, os.getpid())
            holding.callback(cache.entries.release, hold)
            del files[MANIFEST]  # it says more than the hash covers
        else:
            files = await self._models.fetch(spec.repo, spec.commit, spec.inputs, holding)
            for path, digest in files.items():
                if not await _is_content(cache.store.blobs[digest], Digest(spec.inputs[path])):
                    raise Corrupt(f"the Hub now lists other content for commit {spec.commit}")
        return {path: cache.store.blobs[digest] for path, digest in files.items()}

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


async def _is_content(blob: Blob, wanted: Digest) -> bool:
    """A small file that was imported with no hash has another kind of digest on the Hub."""
    if (blob.digest.kind, wanted.kind) != ("git", "sha256"):
        return blob.digest == wanted
    with blob.open() as file:
        return wanted.matches(await trio.to_thread.run_sync(hashlib.file_digest, file, "sha256"))
