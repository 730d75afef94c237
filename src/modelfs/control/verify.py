"""`verify`: rehashes the complete files, drops the bad ones, and gets them back."""

import errno
import logging
from contextlib import suppress
from functools import partial

import trio

from modelfs.cache import Cache, hashing
from modelfs.cache.blob import Blob
from modelfs.cache.catalog import Revision
from modelfs.control.lookup import require_trust
from modelfs.control.manage import process_name
from modelfs.control.messages.verify import BadFile, Verified, Verify
from modelfs.control.server import Client
from modelfs.digest import Digest
from modelfs.errors import as_error
from modelfs.transfer.download import Need
from modelfs.transfer.reader import fetch_all
from modelfs.tree.root import Tree

log = logging.getLogger(__name__)

_UNREADABLE = (errno.EIO, errno.EBADMSG, errno.EUCLEAN)  # the file's fault, not the daemon's
_REPAIRS_AT_ONCE = 4

Use = tuple[Revision, str]  # and the file's path in it


async def verify(tree: Tree, request: Verify, client: Client) -> Verified:
    require_trust(tree, client, "verify the cache")
    cache = tree.cache
    blobs = [blob for blob in cache.store.blobs.values() if blob.published]
    blobs.sort(key=lambda blob: -blob.digest.size)  # so that the cores finish together
    total, done = sum(blob.digest.size for blob in blobs), 0
    running: set[hashing.Work] = set()
    client.progress = lambda: (done + sum(work.done for work in running), total)
    queue, failures = iter(blobs), list[OSError]()
    found: list[tuple[BadFile, list[Use]]] = []

    async def check() -> None:
        nonlocal done
        for blob in queue:
            running.add(work := hashing.Work())
            try:
                if fault := await _fault(blob, work):
                    found.append(_drop(cache, blob, fault))
            except OSError as error:
                failures.append(error)
            running.remove(work)
            done += blob.digest.size

    async with trio.open_nursery() as nursery:
        for _ in range(hashing.WORKERS):
            nursery.start_soon(check)
    if failures:
        raise failures[0]
    found += await _lost_earlier(cache, {bad.digest for bad, _ in found})
    if request.repair:
        turns = trio.CapacityLimiter(_REPAIRS_AT_ONCE)
        async with trio.open_nursery() as nursery:
            for bad, uses in found:
                nursery.start_soon(_repair, tree, bad, uses, client, turns)
    with suppress(OSError):  # on a read-only disk
        await cache.store.sync_names()
    mended, unhashed = await cache.index.audit(), sum(not it.digest.checks_content for it in blobs)
    return Verified(len(blobs), total, [bad for bad, _ in found], mended, unhashed)


async def _fault(blob: Blob, work: hashing.Work) -> str | None:
    """None also for a file that is evicted meanwhile."""
    try:
        if await work.run(partial(work.matches, blob.path, blob.digest)):
            return None
        fault = "corrupt" if work.done >= blob.digest.size else "missing"
    except FileNotFoundError:
        fault = "missing"
    except OSError as error:
        if error.errno not in _UNREADABLE:
            raise
        fault = "unreadable"
    return None if blob.discarded else fault


def _drop(cache: Cache, blob: Blob, fault: str) -> tuple[BadFile, list[Use]]:
    cache.store.condemn(blob)
    bad, uses = _describe(cache, blob.digest, fault)
    log.warning("dropped the %s file %s from the cache", fault, blob.digest)
    return bad, uses


async def _lost_earlier(cache: Cache, known: set[str]) -> list[tuple[BadFile, list[Use]]]:
    """What an earlier `verify` dropped and nobody has read since, and what imports lack."""
    store, entries, suspects = cache.store, cache.entries, set(cache.store.condemned)
    for revision in [r for r in cache.catalog.revisions.values() if r.imported]:
        await trio.lowlevel.checkpoint()
        for file in cache.catalog.listing(revision).files:
            if file.digest and file.digest not in store.blobs and revision.key in entries.by_key:
                entries.link(revision.key, file.digest)
                suspects.add(file.digest)
    lost = (d for d in suspects - known if not store.complete(d))
    return [_describe(cache, digest, "missing") for digest in lost if digest in entries.owners]


def _describe(cache: Cache, digest: Digest, fault: str) -> tuple[BadFile, list[Use]]:
    uses, holders = [], set[str]()
    for entry in cache.entries.owners.get(digest, ()):
        holders.update(process_name(hold.pid) for hold in entry.holds if hold.digest == digest)
        if revision := cache.catalog.revisions.get(entry.key):
            files = cache.catalog.listing(revision).files
            uses += [(revision, file.path) for file in files if file.digest == digest]
    paths = [revision.path(path) for revision, path in uses]
    return BadFile(str(digest), fault, paths, sorted(holders)), uses


async def _repair(
    tree: Tree, bad: BadFile, uses: list[Use], client: Client, turns: trio.CapacityLimiter
) -> None:
    """Any one of the revisions that have the file will do. With none, nothing is owed."""
    async with turns:
        for revision, path in uses:
            try:
                if revision.engine:
                    await _build(tree, revision)
                else:
                    await _fetch(tree, revision, path, client)
            except Exception as error:
                bad.error = str(as_error(error))
            else:
                bad.error = None
                break
    bad.repaired = bad.error is None


async def _fetch(tree: Tree, revision: Revision, path: str, client: Client) -> None:
    [reader] = tree.files.hold(revision, [await tree.files.remote(revision, path)], client.pid)
    try:
        await fetch_all([reader], Need.SAVED)
    finally:
        reader.close()


async def _build(tree: Tree, revision: Revision) -> None:
    engine = tree.engine_tree.named(revision.engine or "")
    await tree.engines.save(await tree.engines.ensure(engine, retry=True))
