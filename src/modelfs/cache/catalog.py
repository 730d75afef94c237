"""What the host knows of repos, kept so that cached models need no network."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from modelfs.cache.budget import Budget
from modelfs.cache.entries import Entries
from modelfs.cache.index import Index
from modelfs.listing import Listing
from modelfs.names import ENGINES, MODELS, abbreviates

MAX_UNUSED = 1000  # revisions remembered with none of their files cached

_unpack = functools.lru_cache(maxsize=32)(Listing.unpack)


def engine_key(engine: str, build: str) -> str:
    return f"/{ENGINES}/{engine}@{build}"


@dataclass(eq=False)
class Revision:
    """An immutable set of files: a repo's commit, or one build of an engine."""

    key: str  # <repo>@<commit>, which also names its entry in the cache
    restricted: bool  # gated or private
    modified: float
    size: int
    packed: bytes | None = None  # the listing, once it has been read from the index
    refs: set["Ref"] = field(default_factory=set)  # that lead here

    @property
    def repo(self) -> str:
        return self.key.partition("@")[0]

    @property
    def commit(self) -> str:
        return self.key.partition("@")[2]

    @property
    def engine(self) -> str | None:
        return self.repo.rpartition("/")[2] if self.key[0] == "/" else None

    @property
    def is_model(self) -> bool:
        return self.key[0] != "/"

    def path(self, file: str = "") -> str:
        """The one spelling of a path in the mount that logs and messages use."""
        folder = self.repo[1:] if self.engine else f"{MODELS}/{self.repo}/{self.commit}"
        return f"{folder}/{file}" if file else folder


@dataclass(eq=False)
class Ref:
    """Where a revision's name leads. Each old name of a repo has its own, as it may be reused."""

    name: str  # the repo as it was asked for, in lower case
    rev: str
    revision: Revision
    checked: float
    newer: str | None = None
    retry_at: float = 0  # no check before this time
    still_until: float = 0  # no move before this time

    @property
    def fixed(self) -> bool:
        return abbreviates(self.rev, self.revision.commit)


class Catalog:
    def __init__(self, index: Index, entries: Entries, budget: Budget) -> None:
        self.revisions: dict[str, Revision] = {}
        self.refs: dict[str, dict[str, Ref]] = {}  # by lower-case name, then rev
        self.repos: dict[str, dict[str, Revision]] = {}  # by lower-case id, then commit
        # A forgotten revision may still be somebody's working directory or bind mount.
        self._alive = weakref.WeakValueDictionary[str, Revision]()
        self.on_restrict: Callable[[str, str, bool], None] = lambda *_: None
        self._index = index
        self._entries = entries
        self._budget = budget
        for key, restricted, modified, size in index.read(
            "SELECT key, restricted, modified, size FROM revisions ORDER BY rowid"
        ):
            self._register(Revision(key, bool(restricted), modified, size))
        for name, rev, key, newer, checked in index.read(
            "SELECT name, rev, revision, newer, checked FROM refs"
        ):
            if revision := self.revisions.get(key):
                self._register_ref(Ref(name, rev, revision, checked, newer))

    def listing(self, revision: Revision) -> Listing:
        return _unpack(self.packed(revision))

    def ref(self, name: str, rev: str) -> Ref | None:
        return self.refs.get(name.lower(), {}).get(rev)

    def knows(self, name: str) -> bool:
        return name.lower() in self.refs or name.lower() in self.repos

    def named(self, name: str) -> list[Revision]:
        """Every revision of the repo that this name, present or old, leads to."""
        refs = self.refs.get(name.lower(), {}).values()
        ids = dict.fromkeys([name.lower(), *(ref.revision.repo.lower() for ref in refs)])
        return [revision for repo in ids for revision in self.repos.get(repo, {}).values()]

    async def add(self, key: str, restricted: bool, modified: float, listing: Listing) -> Revision:
        """Remember a revision, or replace its listing with one that withholds no hashes."""
        packed = listing.pack()
        room = 2 * len(packed) + 4096  # once in the index, once in its log
        self._budget.promise(room)
        try:
            revision = self._alive.get(key) or Revision(key, restricted, modified, listing.size)
            revision.packed, revision.size = packed, listing.size
            self._prune()
            self._store(revision)
            if room > 1 << 16:
                await self._index.flush()
        finally:
            self._budget.promise(-room)
        return revision

    def revive(
        self, key: str, restricted: bool, modified: float, size: int, packed: bytes
    ) -> Revision:
        """A revision that the last daemon gave to the kernel, whether or not the index has it."""
        return self._alive.setdefault(key, Revision(key, restricted, modified, size, packed))

    def keep(self, revision: Revision) -> None:
        """Remember again a revision that is in use after it was forgotten."""
        if revision.key not in self.revisions:
            self._store(revision)

    def restrict(self, repo: str, commit: str, restricted: bool) -> None:
        """A private repo closes all its commits. A public one opens only the commit that was seen,
        since its history may have been rewritten, or its name taken again."""
        for revision in self.repos.get(repo.lower(), {}).values():
            if restricted or revision.commit == commit:
                self.restrict_one(revision, restricted)
        self.on_restrict(repo, commit, restricted)

    def restrict_one(self, revision: Revision, restricted: bool) -> None:
        if revision.restricted != restricted:
            revision.restricted = restricted
            update = "UPDATE revisions SET restricted = ? WHERE key = ?"
            self._index.write(update, restricted, revision.key)

    def save(self, ref: Ref) -> None:
        self.keep(ref.revision)
        self._register_ref(ref)
        row = ref.name, ref.rev, ref.revision.key, ref.newer, ref.checked
        self._index.write("INSERT OR REPLACE INTO refs VALUES (?, ?, ?, ?, ?)", *row)

    def move(self, ref: Ref, revision: Revision, now: float) -> None:
        ref.revision.refs.discard(ref)
        ref.revision, ref.newer, ref.checked = revision, None, now
        self.save(ref)

    def forget(self, revision: Revision) -> None:
        if revision.key not in self.revisions:
            return
        self.packed(revision)
        del self.revisions[revision.key]
        if not revision.engine:
            _remove(self.repos, revision.repo.lower(), revision.commit)
        while revision.refs:
            ref = revision.refs.pop()
            _remove(self.refs, ref.name, ref.rev)
        self._index.write("DELETE FROM refs WHERE revision = ?", revision.key)
        self._index.write("DELETE FROM revisions WHERE key = ?", revision.key)

    def packed(self, revision: Revision) -> bytes:
        if revision.packed is None:
            query = "SELECT listing FROM revisions WHERE key = ?"
            revision.packed = bytes(self._index.read(query, revision.key).fetchall()[0][0])
        return revision.packed

    def _register(self, revision: Revision) -> None:
        self.revisions[revision.key] = self._alive[revision.key] = revision
        if not revision.engine:
            self.repos.setdefault(revision.repo.lower(), {})[revision.commit] = revision

    def _register_ref(self, ref: Ref) -> None:
        if replaced := self.ref(ref.name, ref.rev):
            replaced.revision.refs.discard(replaced)
        self.refs.setdefault(ref.name, {})[ref.rev] = ref
        ref.revision.refs.add(ref)

    def _store(self, revision: Revision) -> None:
        self._register(revision)
        row = revision.key, revision.restricted, revision.modified, revision.size, revision.packed
        self._index.write("INSERT OR REPLACE INTO revisions VALUES (?, ?, ?, ?, ?)", *row)

    def _prune(self) -> None:
        unused = [r for key, r in self.revisions.items() if key not in self._entries.by_key]
        for revision in unused[:-MAX_UNUSED]:
            self.forget(revision)


def _remove(
    table: dict[str, dict[str, Ref]] | dict[str, dict[str, Revision]], outer: str, inner: str
) -> None:
    del table[outer][inner]
    if not table[outer]:
        del table[outer]
