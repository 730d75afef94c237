"""`prefetch` and `pin`."""

from contextlib import suppress

import trio

from modelfs import remote_code, selection
from modelfs.cache.blob import Blob
from modelfs.control import durable, messages
from modelfs.control.lookup import Target, find, require_trust
from modelfs.control.pacing import Pace
from modelfs.control.server import Client
from modelfs.errors import BadInput, Busy
from modelfs.transfer.download import Need, RemoteFile
from modelfs.transfer.reader import fetch_all
from modelfs.tree.root import Tree


async def prefetch(
    tree: Tree, request: messages.Prefetch, client: Client
) -> messages.Fetched | messages.Choice:
    if request.pin or request.force:
        require_trust(tree, client, "pin models" if request.pin else "replace cached files")
    target = await find(tree, client, request.path)
    revision, cache = target.revision, tree.cache
    chosen = await trio.to_thread.run_sync(_choose, target, request, abandon_on_cancel=True)
    if chosen.quantisations:
        options = [messages.Option(q.name, q.size, q.include) for q in chosen.quantisations]
        return messages.Choice(options)
    files, report, pace = [], [], Pace()
    for path in chosen.files:
        await pace.step()
        files.append(file := await tree.files.remote(revision, path))
        blob = cache.store.intact(file.digest)
        report.append(messages.FetchedFile(path, file.digest.size, bool(blob and blob.verified)))
    code_repos = await _code_repos(tree, files) if request.dry_run else []
    if not request.dry_run:
        if request.force:
            await discard(tree, files)
        readers = tree.files.hold(revision, files, client.pid)
        try:
            total = sum(file.digest.size for file in files)
            client.progress = lambda: (sum(r.blob.present for r in readers if r.blob), total)
            await fetch_all(readers, Need.SAVED)
            if request.pin and readers:
                cache.entries.pin(cache.entries.by_key[revision.key], True)
            await durable.save(cache, durable.is_news(request, report))
            code_repos = await _code_repos(tree, files)
        finally:
            with trio.CancelScope(shield=True):
                for reader in readers:
                    reader.close()
                    await pace.step()
    entry = cache.entries.by_key.get(revision.key)
    pinned = entry is not None and entry.pinned
    return messages.Fetched(revision.repo, revision.commit, report, pinned, code_repos)


async def _code_repos(tree: Tree, files: list[RemoteFile]) -> list[str]:
    """As far as the configs that are cached tell."""

    def read(blobs: list[Blob]) -> list[str]:
        found: set[str] = set()
        for blob in blobs:
            with suppress(OSError), blob.open() as file:
                found |= remote_code.repos(file.readall())
        return sorted(found)

    configs = (f.digest for f in files if remote_code.may_name_code(f.path, f.digest.size))
    blobs = [blob for blob in map(tree.cache.store.blobs.get, configs) if blob and blob.verified]
    return await trio.to_thread.run_sync(read, blobs, abandon_on_cancel=True) if blobs else []


def _choose(target: Target, request: messages.Prefetch) -> selection.Selection:
    """Within a folder, names and patterns are relative to it."""
    if target.is_file:
        return selection.Selection([target.path], [])
    prefix = f"{target.path}/" if target.path else ""
    sizes = {file.path.removeprefix(prefix): file.size for file in target.files}
    chosen = selection.choose(sizes, request.include, request.exclude)
    return selection.Selection([prefix + path for path in chosen.files], chosen.quantisations)


async def discard(tree: Tree, files: list[RemoteFile]) -> None:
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
