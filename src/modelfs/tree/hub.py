"""What the paths under hub/ mean: the same models, laid out as an HF_HUB_CACHE.

A client writes whatever it misses in its cache, and the mount is read-only. So all that a client
looks for is there, though listings show only refs and snapshots.
"""

import trio

from modelfs import hub_layout
from modelfs.cache.catalog import Catalog, Revision
from modelfs.errors import Absent, NotFound
from modelfs.hub_layout import BLOBS, LOCKS, REFS, SNAPSHOTS, TREES
from modelfs.origins.hub import Hub
from modelfs.tree.branches import WAIT_FOR_CHECK, Branches
from modelfs.tree.hub_ahead import Ahead
from modelfs.tree.hub_refs import Refs
from modelfs.tree.hub_trees import tree_file
from modelfs.tree.place import FOREVER, LEASE, Page, Place, TreePath
from modelfs.tree.policy import Policy
from modelfs.tree.resolver import Resolver

_MARKERS = {
    "CACHEDIR.TAG": b"Signature: 8a477f597d28d172789f06886806bc55\n",
    "version.txt": b"1",  # of the layout, for transformers 4
}


def _repo(folder: str) -> str:
    if repo := hub_layout.repo_of(folder):
        return repo
    raise NotFound(
        "hub/ has only models, each in a folder models--OWNER--NAME",
        "give a dataset or anything else a cache_dir of its own",
    )


class HubView:
    def __init__(
        self,
        hub: Hub,
        catalog: Catalog,
        resolver: Resolver,
        branches: Branches,
        policy: Policy,
        nursery: trio.Nursery,
    ) -> None:
        self._catalog = catalog
        self._resolver = resolver
        self._branches = branches
        self._policy = policy
        self._ahead = Ahead(catalog, resolver, nursery)
        self._refs = Refs(hub, catalog, resolver, self._ahead)

    def peek(self, path: TreePath) -> Place | None:
        if path[1] in _MARKERS:
            return Place(path, text=_MARKERS[path[1]], lease=FOREVER)
        if path[1] == LOCKS and len(path) <= 3:
            return Place(path, lease=FOREVER)
        if path[1] == BLOBS:
            raise Absent("hub/ has no blobs that repos share", "files are under snapshots/")
        name = _repo(path[1])
        if len(path) == 2:
            known = self._resolver.known_repo(name)
            return Place(path, name=name, lease=FOREVER) if known else None
        if len(path) == 3 and path[2] in hub_layout.FOLDERS:
            return Place(path, lease=FOREVER)
        if path[2] == REFS:
            return self._refs.peek(path, name)
        if not (commit := hub_layout.commit_of(path[2:])):
            raise NotFound(
                "a repo's folder has no such path", "its files are in snapshots/FULL_COMMIT_ID"
            )
        revision = self._resolver.known(name, commit)
        return self._of_commit(path, name, revision) if revision else None

    async def _freshened(self, path: TreePath, place: Place | None) -> Place | None:
        if not place or not place.rev:
            return place
        if path[2] == REFS:
            await self._branches.freshen(place.name, place.rev)
        elif revision := self._resolver.known(place.name, place.rev):
            with trio.move_on_after(WAIT_FOR_CHECK):
                await self._ahead.notice(place.name, revision, is_new=False)
        return self.peek(path)

    async def lookup(self, path: TreePath, peeked: Place | None, pid: int) -> Place | None:
        """The process that asks may be ahead of a branch."""
        place = await self._freshened(path, peeked)
        if place and place.lease:
            return place
        if commit := hub_layout.commit_of(path[2:]):
            self._ahead.enter(pid, _repo(path[1]), commit)
        elif place and (newer := self._ahead.followed(pid, place.name, place.rev)):
            return self._refs.file(path, place.name, newer)
        return place

    async def settle(self, path: TreePath, trusted: bool) -> Place:
        while not (place := self.peek(path)):
            name = _repo(path[1])
            if commit := hub_layout.commit_of(path[2:]):
                revision = await self._resolver.resolve(name, commit)
                await self._ahead.notice(name, revision, is_new=True)
                return self._of_commit(path, name, revision)
            await (self._refs.ask(path, name) if path[2:] else self._resolver.find_repo(name))
        return place

    async def children(self, path: TreePath, trusted: bool, cursor: object) -> Page:
        """What the host serves. Private repos, commits and branches show to the trusted only."""

        def shown(revision: Revision) -> bool:
            may_see = revision.is_model and (trusted or not revision.restricted)
            return may_see and not self._policy.blocks(revision)

        found: set[str] = set()
        if len(path) == 1:
            revisions = filter(shown, self._catalog.revisions.values())
            found = {hub_layout.folder_of(revision.repo) for revision in revisions}
        elif name := hub_layout.repo_of(path[1]):
            if len(path) == 2:
                found = {BLOBS, REFS, SNAPSHOTS}
            elif path[2] == SNAPSHOTS:
                found = {revision.commit for revision in filter(shown, self._catalog.named(name))}
            elif path[2] == REFS:
                found = {part for part, ref in self._refs.below(path, name) if shown(ref.revision)}
        return Page.of(sorted(found))

    def _of_commit(self, path: TreePath, name: str, revision: Revision) -> Place:
        if path[4:]:
            return self._missing(path, revision)
        text = None
        if path[2] == TREES:
            text = tree_file(self._catalog.listing(revision), revision.commit)
        return Place(
            path,
            revision if path[2] == SNAPSHOTS else None,
            name,
            revision.commit,
            text=text,
            private=path[2] != SNAPSHOTS and revision.restricted,
            lease=0 if self._ahead.is_ahead(name, revision) else LEASE,
        )

    def _missing(self, path: TreePath, revision: Revision) -> Place:
        """Under .no_exist: an empty file for each that the revision lacks, which saves the client
        a call. A name with no dot is taken for a missing folder; if wrongly, the client calls."""
        listing = self._catalog.listing(revision)
        number = listing.find(path[4:])
        if number is not None and not listing.is_folder(number):
            raise Absent("the revision has this file", "it is under snapshots/")
        is_file = number is None and "." in path[-1]
        lease = 0 if revision.is_snapshot else FOREVER  # the rest of its commit may yet appear
        return Place(path, text=b"" if is_file else None, lease=lease)
