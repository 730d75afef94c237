"""What `prefetch` and `pin` do alike for models and for objects."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import trio

from modelfs.cache.catalog import Revision
from modelfs.control import messages
from modelfs.control.pacing import Pace
from modelfs.control.server import Client
from modelfs.errors import BadInput, Busy
from modelfs.transfer.download import Need, RemoteFile
from modelfs.transfer.reader import Reader, fetch_all
from modelfs.tree.root import Tree

# Call just before a pin, with its name as a target and whether that is pinned already.
OnPin = Callable[[str, bool], None]

_HOLDS_AT_ONCE = 32


def describe(tree: Tree, name: str, file: RemoteFile) -> messages.FetchedFile:
    store = tree.cache.store
    cached = store.intact(file.digest) and store.complete(file.digest)
    return messages.FetchedFile(name, file.digest.size, bool(cached))


@asynccontextmanager
async def saved(
    tree: Tree, wanted: Mapping[Revision, list[RemoteFile]], client: Client, *, afresh: bool
) -> AsyncIterator[None]:
    """Inside, the files are checked, on disk and held. NoSpace comes before any is fetched."""
    files = [file for some in wanted.values() for file in some]
    if afresh:
        await _discard(tree, files)
    tree.cache.budget.admit(file.digest for file in files)
    readers, pace = list[Reader](), Pace()
    try:
        for revision, some in wanted.items():
            for at in range(0, len(some), _HOLDS_AT_ONCE):
                readers += tree.files.hold(revision, some[at : at + _HOLDS_AT_ONCE], client.pid)
                await pace.step()
        total = sum(file.digest.size for file in files)
        client.progress = lambda: (sum(r.blob.present for r in readers if r.blob), total)
        await fetch_all(readers, Need.SAVED)
        yield
    finally:
        with trio.CancelScope(shield=True):
            for reader in readers:
                reader.close()
                await pace.step()


async def _discard(tree: Tree, files: list[RemoteFile]) -> None:
    """Drop the cached copies, but not while they are open or could not be fetched again."""
    cache = tree.cache
    if any(e.imported for file in files for e in cache.entries.owners.get(file.digest, ())):
        raise BadInput("an import has these files, and cannot get them back", "leave out --force")
    if files:
        await tree.files.probe(max(files, key=lambda file: file.digest.size))
    if held := next((file for file in files if file.digest in cache.entries.held), None):
        raise Busy(f"{held.path} is open", "close it, or leave out --force")
    cache.budget.admit(file.digest for file in files)
    for file in files:
        if blob := cache.store.blobs.get(file.digest):
            cache.store.remove(blob)
            cache.entries.reweigh(file.digest)
