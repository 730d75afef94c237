"""A repo's refs/ under hub/: a file for each branch or tag, which holds its commit's id."""

import re
from collections.abc import Iterator
from contextlib import suppress

from modelfs import names
from modelfs.cache.catalog import Catalog, Ref, Revision
from modelfs.errors import Absent, Denied, NoSuchRevision, NotFound
from modelfs.origins.hub import Hub
from modelfs.recent import Recent
from modelfs.tree.hub_ahead import Ahead
from modelfs.tree.place import LEASE, Place, TreePath
from modelfs.tree.resolver import Resolver

_FOLDERS = ("refs", "refs/pr", "refs/convert")
_BEING_WRITTEN = re.compile(r".*\.[0-9a-f]{8}\.tmp")
_REMEMBER_NAMES = 60  # seconds


def _rev(path: TreePath) -> str:
    return "/".join(path[3:])


class Refs:
    """A name with slashes is nested, so only the Hub can tell a folder from a mistake."""

    def __init__(self, hub: Hub, catalog: Catalog, resolver: Resolver, ahead: Ahead) -> None:
        self._hub = hub
        self._catalog = catalog
        self._resolver = resolver
        self._ahead = ahead
        self._names = Recent[str, list[str]](64)

    def peek(self, path: TreePath, name: str) -> Place | None:
        rev = _rev(path)
        if names.is_commit(rev) or not names.is_rev(rev) or _BEING_WRITTEN.fullmatch(rev):
            raise Absent("no branch or tag can have this name", "commits are under snapshots/")
        if not self._catalog.ref(name, rev) and self._is_folder(name, rev):
            return Place(path)
        try:
            revision = self._resolver.known(name, rev)
        except NoSuchRevision:
            if self._names.get(name.lower()) is None:
                return None
            raise
        return self.file(path, name, revision) if revision else None

    def file(self, path: TreePath, name: str, revision: Revision) -> Place:
        """While a newer commit waits, not every process reads the same here."""
        ref = self._catalog.ref(name, _rev(path))
        return Place(
            path,
            name=name,
            rev=_rev(path),
            text=revision.commit.encode(),
            private=revision.restricted,
            lease=0 if ref and self._ahead.newer(ref) else LEASE,
        )

    async def ask(self, path: TreePath, name: str) -> None:
        """Learn from the Hub what `peek` needs."""
        try:
            await self._resolver.resolve(name, _rev(path))
        except NoSuchRevision:
            found = []
            with suppress(NotFound, Denied):  # a mirror may not list them
                found = await self._hub.ref_names(name)
            self._names.put(name.lower(), found, _REMEMBER_NAMES)

    def below(self, path: TreePath, name: str) -> Iterator[tuple[str, Ref]]:
        """The known refs in this folder, each with the child that it is or is in."""
        folder = list(path[3:])
        for ref in self._catalog.refs.get(name.lower(), {}).values():
            parts = ref.rev.split("/")
            if not ref.fixed and parts[: len(folder)] == folder and parts != folder:
                yield parts[len(folder)], ref

    def _is_folder(self, name: str, rev: str) -> bool:
        known = [*self._catalog.refs.get(name.lower(), ()), *(self._names.get(name.lower()) or ())]
        return rev in _FOLDERS or any(other.startswith(f"{rev}/") for other in known)
