"""`why`: what an access to a path would meet now, or else what the last one met."""

import errno
from contextlib import suppress

from modelfs import names, selection
from modelfs.control import engines, messages
from modelfs.control.lookup import Target, find
from modelfs.control.server import Client
from modelfs.errors import Denied, ModelfsError, NoSpace, NotFound
from modelfs.listing import Item
from modelfs.tree.root import Tree
from modelfs.units import format_size

READ_ONLY = "only a write would fail (EROFS): copy the folder to change it"


async def explain(tree: Tree, request: messages.Explain, client: Client) -> messages.Explanation:
    asked = path = "/".join(request.path) or "/"
    try:
        if len(request.path) < 2:
            await tree.walk(request.path)
            return messages.Explanation(path, True, None, "a folder of the mount", READ_ONLY, 0)
        if request.path[0] == names.ENGINES:
            state = await engines.state(tree, request.path, client)
            return messages.Explanation(path, True, None, state, READ_ONLY, 0)
        target = await find(tree, client, request.path)
        missing = {it.path: it for it in target.files if not tree.cache.store.complete(it.digest)}
        prefix = f"{target.revision.path()}/"
        for failed, error in tree.failures.under(target.revision.path(target.path)):
            if file := missing.get(failed.removeprefix(prefix)):
                path = failed
                await _try(tree, target, file)
                if not isinstance(error, Denied | NoSpace | NotFound):  # those have just passed
                    raise type(error)(f"the last access failed: {error.cause}", error.remedy)
                path = asked
                break
        else:
            if needed := [missing[name] for name in _needed(tree, target) if name in missing]:
                await _try(tree, target, max(needed, key=lambda file: file.size))
    except ModelfsError as error:
        code = errno.errorcode[error.errno]
        return messages.Explanation(path, False, code, error.cause, error.remedy, error.exit_code)
    remark = READ_ONLY
    if target.place.path != request.path[: len(target.place.path)]:
        remark = f"a loader's path ends in a revision: {path}/{names.DEFAULT_REV}"
    return messages.Explanation(path, True, None, _state(target, missing), remark, 0)


def _needed(tree: Tree, target: Target) -> list[str]:
    """The files that a loader would open. Of a model in use, it has opened what it needs."""
    if target.is_file:
        return [target.path]
    if target.revision.key in tree.cache.entries.by_key:
        return []
    with suppress(NotFound):
        return selection.choose({file.path: file.size for file in target.files}).files
    return []


async def _try(tree: Tree, target: Target, item: Item) -> None:
    file = await tree.files.remote(target.revision, item.path)
    tree.cache.budget.admit([file.digest])
    await tree.files.probe(file)


def _state(target: Target, missing: dict[str, Item]) -> str:
    commit = f"commit {target.revision.commit[:12]} of {target.revision.repo}"
    if target.is_file:
        state = "not cached yet, and will be fetched as it is read" if missing else "cached"
        return f"this file of {commit} ({format_size(target.files[0].size)}) is {state}"
    cached = len(target.files) - len(missing)
    return f"{cached} of {len(target.files)} files of {commit} are cached"
