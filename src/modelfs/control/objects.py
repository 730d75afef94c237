"""The commands, where their target is a key or a prefix in a store."""

import errno
from contextlib import suppress

import trio

from modelfs import selection
from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.control import durable, fetching, messages
from modelfs.control.explain import READ_ONLY
from modelfs.control.lookup import open_store, require_trust
from modelfs.control.manage import PINNED, finish_removal, kept_open, unpin_all
from modelfs.control.pacing import Pace
from modelfs.control.server import Client
from modelfs.errors import BadInput, Denied, ModelfsError, NoSpace, NotFound
from modelfs.origins.protocol import Changed
from modelfs.tree.branches import outlast_leases
from modelfs.tree.objects import overwritten
from modelfs.tree.place import TreePath
from modelfs.tree.root import Tree
from modelfs.tree.store_names import StoreNames
from modelfs.tree.store_versions import BUCKET, fingerprint
from modelfs.units import format_size


async def locate(tree: Tree, request: messages.Locate, client: Client) -> messages.Location:
    if request.path[1:]:
        store = open_store(tree, client, request.path)
        if len(request.path) >= BUCKET:
            await store.find(request.path)
    return messages.Location("/".join(request.path), "", "", "")


async def prefetch(
    tree: Tree, request: messages.Prefetch, client: Client, on_pin: fetching.OnPin
) -> messages.Fetched:
    if request.pin or request.force:
        require_trust(tree, client, "pin objects" if request.pin else "replace cached files")
    store = open_store(tree, client, request.path)
    with suppress(Changed):
        return await _prefetch(tree, store, request, client, on_pin)
    store.give_up(request.path, client.pid)
    try:
        return await _prefetch(tree, store, request, client, on_pin)
    except Changed:
        if store.memory.has_load(request.path) or store.memory.has_load(request.path[:-1]):
            raise overwritten() from None
        raise


async def _prefetch(
    tree: Tree,
    store: StoreNames,
    request: messages.Prefetch,
    client: Client,
    on_pin: fetching.OnPin,
) -> messages.Fetched:
    """A prefix may be a dataset, so all of it is taken unless patterns say otherwise."""
    cache, (folder, infos) = tree.cache, await tree.objects.walk(request.path)
    names = list(infos)
    if folder == request.path and infos:
        sizes = {name: info.size for name, info in infos.items()}
        patterns = request.include or ("*",), request.exclude
        names = (await trio.to_thread.run_sync(selection.choose, sizes, *patterns)).files
    wanted, fetched, pace = {}, [], Pace()
    for name in names:
        await pace.step()
        revision = store.revision((*folder, *name.split("/")), infos[name])
        wanted[revision] = [file := tree.objects.remote(revision)]
        fetched.append(fetching.describe(tree, name, file))
    if not request.dry_run:
        async with fetching.saved(tree, wanted, client, afresh=request.force):
            for revision in wanted if request.pin else ():
                _move_pin(cache, revision, on_pin)
                await pace.step()
            await durable.save(cache, durable.is_news(request, fetched))
    entries = [cache.entries.by_key.get(revision.key) for revision in wanted]
    pinned = bool(entries) and all(entry and entry.pinned for entry in entries)
    return messages.Fetched("/".join(request.path), "", fetched, pinned)


def _move_pin(cache: Cache, revision: Revision, on_pin: fetching.OnPin) -> None:
    """No path leads to a key's earlier versions."""
    earlier = cache.catalog.pinned(cache.catalog.objects.versions(revision.object_path))
    on_pin("/".join(revision.object_path), bool(earlier))
    if not earlier.pop(revision, None):
        cache.entries.pin(cache.entries.by_key[revision.key], True)
    for entry in earlier.values():
        cache.entries.pin(entry, False)


async def unpin(tree: Tree, request: messages.Unpin, client: Client) -> list[messages.Model]:
    require_trust(tree, client, "unpin objects")
    return await unpin_all(tree, _known(tree, request.path))


async def remove(tree: Tree, request: messages.Remove, client: Client) -> messages.Removed:
    require_trust(tree, client, "remove objects")
    cache = tree.cache
    before, removed, kept, pace = cache.store.used, [], [], Pace()
    for revision in _known(tree, request.path):
        await pace.step()
        entry, path = cache.entries.by_key.get(revision.key), "/".join(revision.object_path)
        if entry and entry.pinned:
            kept.append(messages.Kept(path, PINNED))
        elif entry and entry.holds:
            kept += kept_open(list(entry.holds))
        else:
            if entry:
                cache.entries.clear(entry)
            cache.catalog.forget(revision)
            removed.append(path)
    return await finish_removal(tree, before, sorted(set(removed)), kept)


def _versions(tree: Tree, path: TreePath) -> list[Revision]:
    index = tree.cache.catalog.objects
    return [*index.versions(path), *index.below(path)]


def _known(tree: Tree, path: TreePath) -> list[Revision]:
    """Every version at or below the path, also of a store that the config no longer has."""
    if not (found := _versions(tree, path)):
        raise NotFound("the host has no such object", "see modelfs ls")
    return found


async def refresh(tree: Tree, request: messages.Refresh, client: Client) -> messages.Refreshed:
    require_trust(tree, client, "refresh stores")
    path = request.path
    if len(path) < BUCKET:
        raise BadInput("this names no bucket", "refresh a bucket, a prefix or a key")
    store = open_store(tree, client, path)
    old = _state(store, path)
    store.expire(path)
    try:
        if not (await store.ask(path)).info:
            await store.ask_names(path)
    finally:
        await outlast_leases()
    new = _state(store, path) or fingerprint()
    pinned = old != new and bool(tree.cache.catalog.pinned(_versions(tree, path)))
    return messages.Refreshed("/".join(path), "", old, new, pinned)


def _state(store: StoreNames, path: TreePath) -> str | None:
    """Names the version of a key, or of what is directly in a folder, as it was last heard."""
    seen = store.memory.folder(path[:-1]).seen.get(path[-1])
    if seen and seen.info:
        return store.revision(path, seen.info).commit.partition(".")[0]
    folder = store.memory.folder(path)
    names = sorted((name, it.info and it.info.version) for name, it in folder.seen.items())
    return fingerprint(names) if folder.whole else None


async def explain(tree: Tree, request: messages.Explain, client: Client) -> messages.Explanation:
    path = "/".join(request.path)
    try:
        state = await _explain(tree, request.path, client)
    except ModelfsError as error:
        code = "ENOENT" if isinstance(error, BadInput) else errno.errorcode[error.errno]
        return messages.Explanation(path, False, code, error.cause, error.remedy, error.exit_code)
    return messages.Explanation(path, True, None, state, READ_ONLY, 0)


async def _explain(tree: Tree, path: TreePath, client: Client) -> str:
    store = open_store(tree, client, path) if path[1:] else None
    if not store or len(path) < BUCKET:
        return "a folder of the mount"
    if not (info := (await store.find(path)).info):
        await store.names(path, None)
        for failed, _ in tree.failures.under("/".join(path))[:1]:
            try:
                await _explain(tree, tuple(failed.split("/")), client)
            except ModelfsError as error:
                raise type(error)(f"{failed}: {error.cause}", error.remedy) from None
        cached = {it.object_path for it in _versions(tree, path) if _is_cached(tree, it)}
        return f"a folder of the store, with {len(cached)} of its objects cached"
    revision, what = store.revision(path, info), f"this object ({format_size(info.size)})"
    if _is_cached(tree, revision):
        return f"{what} is cached"
    file = tree.objects.remote(revision)
    tree.cache.budget.admit([file.digest])
    with suppress(Changed):  # an open goes on to the new version
        await tree.files.probe(file)
    for _, last in tree.failures.under(file.path)[:1]:
        if not isinstance(last, Denied | NoSpace | NotFound):  # those have just passed
            raise type(last)(f"the last access failed: {last.cause}", last.remedy)
    return f"{what} is not cached yet, and will be fetched as it is read"


def _is_cached(tree: Tree, revision: Revision) -> bool:
    return all(tree.cache.store.complete(file.digest) for file in tree.listing(revision).files)
