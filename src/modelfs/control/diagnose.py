"""The checks of `doctor` that only the daemon can make: it has its own user and environment."""

import trio

from modelfs.cache.catalog import Revision
from modelfs.checks import Check, disk, origin
from modelfs.tree.root import Tree


async def diagnose(tree: Tree) -> list[Check]:
    cache, budget = tree.cache, tree.cache.budget
    room = budget.used() + budget.available()
    found = disk.in_use(cache.store.folder, budget.limit, room, budget.spare())
    # A mirror may carry few models, so ask for one that it has served.
    refs = (ref for each in cache.catalog.refs.values() for ref in each.values())
    public = (ref for ref in refs if _may_name(tree, ref.revision))
    latest = max(public, key=lambda ref: ref.checked, default=None)
    repo = latest.revision.repo if latest else None
    hub = await trio.to_thread.run_sync(
        origin.check, lambda: tree.hub.gate, repo, abandon_on_cancel=True
    )
    return [found, *hub]


def _may_name(tree: Tree, revision: Revision) -> bool:
    return not (revision.restricted or revision.imported or tree.policy.blocks(revision))
