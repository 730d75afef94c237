"""`prefetch` and `pin`, where their target is a model."""

from contextlib import suppress

import trio

from modelfs import remote_code, selection
from modelfs.cache.blob import Blob
from modelfs.control import durable, fetching, messages
from modelfs.control.lookup import Target, find, require_trust
from modelfs.control.pacing import Pace
from modelfs.control.server import Client
from modelfs.transfer.download import RemoteFile
from modelfs.tree.root import Tree


async def prefetch(
    tree: Tree, request: messages.Prefetch, client: Client, on_pin: fetching.OnPin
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
        report.append(fetching.describe(tree, path, file))
    if request.dry_run:
        code_repos = await _code_repos(tree, files)
    else:
        async with fetching.saved(tree, {revision: files}, client, afresh=request.force):
            if request.pin and files:
                held = cache.entries.by_key[revision.key]
                on_pin(f"{revision.repo}@{revision.commit}", held.pinned)
                cache.entries.pin(held, True)
            await durable.save(cache, durable.is_news(request, report))
            code_repos = await _code_repos(tree, files)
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
    blobs = list(filter(None, map(tree.cache.store.complete, configs)))
    return await trio.to_thread.run_sync(read, blobs, abandon_on_cancel=True) if blobs else []


def _choose(target: Target, request: messages.Prefetch) -> selection.Selection:
    """Within a folder, names and patterns are relative to it."""
    if target.is_file:
        return selection.Selection([target.path], [])
    prefix = f"{target.path}/" if target.path else ""
    sizes = {file.path.removeprefix(prefix): file.size for file in target.files}
    chosen = selection.choose(sizes, request.include, request.exclude)
    return selection.Selection([prefix + path for path in chosen.files], chosen.quantisations)
