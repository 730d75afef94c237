"""`unpin`, `rm` and `refresh`."""

import os

import trio

from modelfs import processes
from modelfs.cache.catalog import Revision
from modelfs.cache.entries import Entry, Hold
from modelfs.control import messages, report
from modelfs.control.lookup import Target, find, find_all, require_trust
from modelfs.control.pacing import Pace
from modelfs.control.server import Client
from modelfs.errors import BadInput, NotFound
from modelfs.tree.branches import outlast_leases
from modelfs.tree.root import Tree

PINNED = "pinned; run modelfs unpin first"
CONFIG_PID = -1  # of the holds that the config's pins take


async def unpin(tree: Tree, request: messages.Unpin, client: Client) -> list[messages.Model]:
    require_trust(tree, client, "unpin models")
    targets = await find_all(tree, client, request.path)
    return await unpin_all(tree, [target.revision for target in targets])


async def unpin_all(tree: Tree, revisions: list[Revision]) -> list[messages.Model]:
    cache, pinned = tree.cache, tree.cache.catalog.pinned(revisions)
    for entry in pinned.values():
        cache.entries.pin(entry, False)
    unpinned = [report.model(cache, revision) for revision in pinned]
    await cache.index.flush()
    return unpinned


async def remove(tree: Tree, request: messages.Remove, client: Client) -> messages.Removed:
    require_trust(tree, client, "remove models")
    cache, targets = tree.cache, await find_all(tree, client, request.path)
    before, removed, kept = cache.store.used, [], []
    for target in targets:
        revision = target.revision
        entry = cache.entries.by_key.get(revision.key)
        if entry and entry.pinned:
            kept.append(messages.Kept(revision.path(), PINNED))
            continue
        if revision.imported and target.path:
            raise BadInput("an import is removed whole", "name the model, not a part of it")
        if revision.imported and entry and entry.holds:  # its holder could not get the rest back
            kept += kept_open(list(entry.holds))
            continue
        with trio.CancelScope(shield=bool(revision.imported)):
            holds = await _release(tree, entry, target) if entry else []
        kept += kept_open(holds)
        if (entry := cache.entries.by_key.get(revision.key)) and entry.pinned:  # meanwhile
            kept.append(messages.Kept(revision.path(), PINNED))
        elif not holds and not target.path:
            cache.catalog.forget(revision)
            removed.append(f"{revision.repo}@{revision.commit}")
    return await finish_removal(tree, before, removed, kept)


async def finish_removal(
    tree: Tree, used_before: int, removed: list[str], kept: list[messages.Kept]
) -> messages.Removed:
    """The answer, once the disk has the space back and the index agrees."""
    freed = used_before - tree.cache.store.used
    await tree.cache.store.freed()
    await tree.cache.index.flush()
    return messages.Removed(freed, removed, kept)


async def refresh(tree: Tree, request: messages.Refresh, client: Client) -> messages.Refreshed:
    require_trust(tree, client, "move branches")
    tree.resolver.forget_misses()
    try:
        place = (await find(tree, client, request.path, local=True)).place
        old = place.revision
    except NotFound:
        place, old = (await find(tree, client, request.path)).place, None
    if old and old.imported == "folder":
        raise BadInput("this model was imported, and has no branch on the Hub", "import it again")
    if old and old.is_snapshot:
        old = await tree.imports.confirm(old)
        await outlast_leases()
    new = await tree.branches.refresh(place.name, place.rev) if old else place.revision
    assert new
    tree.engine_tree.forget_links()
    await tree.cache.index.flush()
    entry = tree.cache.entries.by_key.get(old.key) if old and old is not new else None
    pinned = entry is not None and entry.pinned
    return messages.Refreshed(new.repo, place.rev, old.commit if old else None, new.commit, pinned)


async def _release(tree: Tree, entry: Entry, target: Target) -> list[Hold]:
    """Take the target's files out of the entry. Returns the holds that keep some in it."""
    digests = set(entry.files)
    if target.path:
        digests &= {file.digest for file in target.files}
    entries, pace = tree.cache.entries, Pace()
    for digest in digests:
        await pace.step()
        held = digest in entries.held and any(hold.digest == digest for hold in entry.holds)
        if digest in entry.files and not held and not entry.pinned:
            entries.unlink(entry, digest)
    return [hold for hold in entry.holds if hold.digest in digests or not target.path]


def kept_open(holds: list[Hold]) -> list[messages.Kept]:
    holders = sorted({(hold.path, process_name(hold.pid)) for hold in holds})
    return [messages.Kept(path, f"open in {who}") for path, who in holders]


def process_name(thread: int) -> str:
    if thread == CONFIG_PID:
        return "a pin in the config"
    if thread == os.getpid():
        return "a build"
    if not (status := processes.status(thread)):
        return f"a process that had it from pid {thread}" if thread else "another pid namespace"
    return f"{status['Name']} (pid {status['Tgid']})"
