"""What the paths under models/ mean."""

from dataclasses import dataclass

from modelfs import names
from modelfs.cache.catalog import Catalog
from modelfs.errors import Blocked, Denied, ModelfsError, NoSuchRevision, NotFound
from modelfs.tree.branches import Branches
from modelfs.tree.place import FOREVER, LEASE, Page, Place, TreePath
from modelfs.tree.resolver import Resolver


@dataclass(frozen=True)
class Reading:
    """One way to read a path: a repo, and perhaps a revision of it."""

    name: str
    rev: str | None = None


def readings(parts: TreePath) -> list[Reading]:
    """What the components below models/ may mean, likeliest first. One bare name is an owner.

    Two components are a repo, or else a revision of an old repo that has no owner.
    """
    *owner, last = parts
    found = []
    if len(parts) <= 2:
        name, at, rev = names.decode(last).partition("@")
        found.append(Reading("/".join([*owner, name]), rev if at else None))
        if "/" in name:
            found.clear()
    if len(parts) >= 2:
        rev = names.decode(last)
        likely = rev == names.DEFAULT_REV or names.is_commit(rev)
        found.insert(0 if likely else 1, Reading("/".join(owner), rev))
    return [
        reading
        for reading in found
        if names.is_repo_id(reading.name) and (reading.rev is None or names.is_rev(reading.rev))
    ]


class Models:
    def __init__(self, catalog: Catalog, resolver: Resolver, branches: Branches) -> None:
        self._catalog = catalog
        self._resolver = resolver
        self._branches = branches

    def peek(self, path: TreePath) -> Place | None:
        """The folder, or None if only the Hub can tell."""
        found = self._search(path, {})
        return found if isinstance(found, Place) else None

    async def lookup(self, path: TreePath, peeked: Place | None, pid: int) -> Place | None:
        """A branch that is due to move does so first."""
        if peeked and peeked.revision and await self._branches.freshen(peeked.name, peeked.rev):
            return self.peek(path)
        return peeked

    async def settle(self, path: TreePath, trusted: bool) -> Place:
        missed: dict[Reading, ModelfsError] = {}
        while not isinstance(found := self._search(path, missed), Place):
            try:
                if found.rev is None:
                    await self._resolver.find_repo(found.name)
                else:
                    await self._resolver.resolve(found.name, found.rev)
            except Blocked:
                raise
            except (NotFound, Denied) as error:
                missed[found] = error
        return found

    async def children(self, path: TreePath, trusted: bool, cursor: object) -> Page:
        """What the host knows, each revision once. Private repos show to the trusted only."""
        parts = [names.decode(part).lower() for part in path[1:]]
        found = set()
        if len(parts) < 2:
            repos = self._catalog.repos
            for known in self._catalog.owners.get(parts[0], ()) if parts else repos:
                revision = next(iter(repos[known].values()))
                repo = revision.repo.split("/")
                if len(repo) > len(parts) and (trusted or not revision.restricted):
                    found.add(repo[len(parts)])
        name = "/".join(parts)
        refs = [ref for ref in self._catalog.refs.get(name, {}).values() if not ref.fixed]
        revs = {ref.rev: ref.revision for ref in refs}
        named = set(revs.values())
        for revision in self._catalog.repos.get(name, {}).values():
            if revision not in named:
                revs[revision.commit] = revision
        found.update(names.encode(rev) for rev, r in revs.items() if trusted or not r.restricted)
        return Page.of(sorted(found))

    def _search(self, path: TreePath, missed: dict[Reading, ModelfsError]) -> Place | Reading:
        """The folder if the host knows it, or else the next reading to ask the Hub about."""
        candidates = readings(path[1:])
        if not candidates:
            raise NotFound(
                "no repo or revision can have this name", "the path is models/OWNER/NAME/REVISION"
            )
        unknown, errors = [], []
        for reading in candidates:
            try:
                if reading in missed:
                    raise missed[reading]
                if place := self._known(path, reading):
                    return place
                unknown.append(reading)
            except ModelfsError as error:
                errors.append(error)
        if outage := next((e for e in errors if not isinstance(e, NotFound | Denied)), None):
            raise outage
        if unknown:
            return unknown[0]
        raise next((error for error in errors if isinstance(error, NoSuchRevision)), errors[0])

    def _known(self, path: TreePath, reading: Reading) -> Place | None:
        if reading.rev is not None:
            revision = self._resolver.known(reading.name, reading.rev)
            return Place(path, revision, reading.name, reading.rev) if revision else None
        if len(path) == 2 or self._resolver.known_repo(reading.name):
            return Place(path, name=reading.name, lease=FOREVER if len(path) == 2 else LEASE)
        return None
