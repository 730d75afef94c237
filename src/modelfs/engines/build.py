"""One build: from held inputs to a whole engine in the cache."""

import hashlib
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import trio
import xxhash

from modelfs.cache import Cache
from modelfs.cache.blob import Blob, disk_cost
from modelfs.cache.catalog import Revision, engine_key
from modelfs.cache.entries import Hold
from modelfs.digest import Digest
from modelfs.engines import outputs
from modelfs.engines.registry import Engine, Registry
from modelfs.engines.spec import MANIFEST, Spec
from modelfs.engines.staging import Staging, staging
from modelfs.engines.toolbox import Toolbox
from modelfs.errors import Busy, Corrupt, ModelfsError, as_error
from modelfs.listing import MAX_FILES, Item, Listing
from modelfs.recipes import Recipe
from modelfs.shared.engines import Built

_LOOK_EVERY = 0.02  # seconds
_SAVE_LOG_EVERY = 1
_FILE_TOO_LARGE = (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)  # directly, or as a shell reports it


class Builder:
    def __init__(self, cache: Cache, registry: Registry, toolbox: Toolbox) -> None:
        self._cache = cache
        self._registry = registry
        self._toolbox = toolbox

    async def build(
        self, engine: Engine, recipe: Recipe, inputs: Mapping[str, Blob]
    ) -> tuple[Revision, Hold]:
        """The new files, and a hold on them for the caller to release."""
        async with staging(self._cache) as stage:
            try:
                return await self._build(engine, recipe, inputs, stage)
            finally:
                engine.lacked = stage.lacked

    async def _build(
        self, engine: Engine, recipe: Recipe, inputs: Mapping[str, Blob], stage: Staging
    ) -> tuple[Revision, Hold]:
        stage.lay_out(inputs)
        await stage.measure()
        began = time.monotonic()
        await self._run(engine, recipe, stage)
        seconds = time.monotonic() - began
        await stage.measure()
        found = await trio.to_thread.run_sync(_collect, engine.spec, recipe, stage.out)
        # Sparse files take their full size once they are counted as content.
        size = sum(disk_cost(file.stat().st_size) for file in set(found.values()))
        stage.fit(max(size, stage.used))
        listing, files = await trio.to_thread.run_sync(_list, engine.spec, found)
        return await self._install(engine, listing, files, stage, seconds)

    async def take(
        self,
        engine: Engine,
        built: Built,
        fetch: Callable[[Mapping[Digest, Path]], Awaitable[None]],
    ) -> tuple[Revision, Hold]:
        """As `build`, from another host's outputs. The manifest is this host's own."""
        spec, wanted = engine.spec, {file.path: file.digest for file in built.files if file.digest}
        async with staging(self._cache) as stage:
            stage.lay_out({})
            paths = {digest: stage.out / digest for digest in wanted.values()}
            stage.take(sum(disk_cost(digest.size) for digest in paths))
            await fetch(paths)
            found = {name: paths[digest] for name, digest in wanted.items()}
            found[MANIFEST] = _write_manifest(spec, stage.work)
            listing, files = await trio.to_thread.run_sync(_list, spec, found)
            if [file for file in listing.files if file.path != MANIFEST] != built.files:
                raise Corrupt("its files do not match their digests")
            return await self._install(engine, listing, files, stage, built.seconds)

    async def _install(
        self,
        engine: Engine,
        listing: Listing,
        files: dict[Digest, Path],
        stage: Staging,
        seconds: float,
    ) -> tuple[Revision, Hold]:
        build_id = hashlib.sha256(listing.pack()).hexdigest()[:40]
        revision = await self._cache.catalog.add(
            engine_key(engine.spec.hash, build_id), engine.state.restricted, time.time(), listing
        )
        self._publish(engine, revision, files, stage, seconds)
        hold = self._cache.entries.hold(revision.key, next(iter(files)), engine.path, os.getpid())
        return revision, hold

    async def _run(self, engine: Engine, recipe: Recipe, stage: Staging) -> None:
        argv = recipe.argv(str(stage.model), str(stage.out), engine.spec.options)
        largest = stage.most()
        status: int | None = None
        failure: ModelfsError | None = None

        async def watch() -> None:
            nonlocal failure
            try:
                await self._watch(engine, stage)
            except Exception as error:
                failure = as_error(error)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = recipe.timeout
            nursery.start_soon(watch)
            try:
                status = await self._toolbox.run(
                    recipe, argv, engine.write_log, stage.work, largest
                )
            except Exception as error:
                failure = as_error(error)
            nursery.cancel_scope.cancel()
        if failure:
            raise failure
        if status is None:
            raise ModelfsError(f"the builder did not end in its timeout of {recipe.timeout:g} s")
        if status:
            await stage.measure()
            if status in _FILE_TOO_LARGE or stage.used >= largest * 0.99:
                raise stage.outgrown(largest)
            raise ModelfsError(_ending(status))

    async def _watch(self, engine: Engine, stage: Staging) -> None:
        saved, saved_at = 0, 0.0
        while True:
            began = time.monotonic()
            await stage.measure()
            if engine.log_end != saved and began - saved_at > _SAVE_LOG_EVERY:
                self._registry.save_log(engine)
                saved, saved_at = engine.log_end, began
            await trio.sleep(max(_LOOK_EVERY, 4 * (time.monotonic() - began)))

    def _publish(
        self,
        engine: Engine,
        revision: Revision,
        files: dict[Digest, Path],
        stage: Staging,
        seconds: float,
    ) -> None:
        """With no await, so that readers see all of the engine or none."""
        store, entries = self._cache.store, self._cache.entries
        old = self._registry.entry(engine)
        self._cache.mapped.sweep()
        if old and old.holds and old.key != revision.key:
            raise Busy("the copy that is there is open, and a reader would get files of both")
        pinned = old is not None and old.pinned
        if old:
            entries.pin(old, False)
            self._registry.evict(engine)
        for digest, path in files.items():
            entry = entries.link(revision.key, digest)
            if not store.intact(digest):
                store.adopt(digest, path)
            entries.reweigh(digest)
        stage.take(0)
        entry.whole = True
        entry.seconds = engine.state.seconds = seconds
        entries.touch(entry.key)
        entries.pin(entry, pinned)
        engine.state.revision = revision.key
        self._cache.catalog.keep(revision)
        self._cache.catalog.restrict_one(revision, engine.state.restricted)


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "the builder was killed, perhaps for lack of memory"
    if status < 0:
        return f"the builder died of a signal ({signal.strsignal(-status)})"
    return f"the builder exited with status {status}"


def _collect(spec: Spec, recipe: Recipe, out: Path) -> dict[str, Path]:
    files = outputs.collect(out, recipe.outputs)
    if len(files) > MAX_FILES:
        raise ModelfsError(f"the builder left over {MAX_FILES:,} files")
    return files | {MANIFEST: _write_manifest(spec, out.parent)}


def _write_manifest(spec: Spec, folder: Path) -> Path:
    (folder / MANIFEST).write_bytes(spec.manifest())
    return folder / MANIFEST


def _list(spec: Spec, files: dict[str, Path]) -> tuple[Listing, dict[Digest, Path]]:
    of_file = {file: _digest(spec, file) for file in set(files.values())}
    digests = {path: of_file[file] for path, file in files.items()}
    try:
        listing = Listing(Item(path, digest.size, digest) for path, digest in digests.items())
    except Corrupt as error:
        raise ModelfsError(f"the builder's output has {error.cause}") from None
    return listing, {digest: files[path] for path, digest in digests.items()}


def _digest(spec: Spec, path: Path) -> Digest:
    """A fast hash is enough: with the engine's own in the name, no other engine shares the file."""
    with path.open("rb") as file:
        content = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return Digest.of("built", spec.hash[:32] + content, path.stat().st_size)
