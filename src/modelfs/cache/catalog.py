"""What the host knows of repos, kept so that cached models need no network."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from modelfs.cache.budget import Budget
from modelfs.cache.entries import Entries, Entry
from modelfs.cache.index import Index
from modelfs.cache.objects import ObjectIndex
from modelfs.cache.schema import seal
from modelfs.cache.unpacked import Unpacked
from modelfs.errors import ModelfsError
from modelfs.listing import Listing
from modelfs.names import ENGINES, MODELS, STORES, abbreviates

MAX_UNUSED = 1000  # revisions remembered with none of their files cached


def engine_key(engine: str, build: str) -> str:
    return f"/{ENGINES}/{engine}@{build}"


def object_key(path: tuple[str, ...], version: str) -> str:
    return f"/{'/'.join(path).replace('%', '%25').replace('@', '%40')}@{version}"


def object_path(repo: str) -> tuple[str, ...]:
    """The path in the mount that an object's key starts with. Empty for any other key."""
    return tuple(unquote(repo[1:]).split("/")) if repo.startswith(f"/{STORES}/") else ()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Revision:
    """An immutable set of files: a repo's commit, an engine's build or an object's version."""

    key: str  # <repo>@<commit>[+<part>], which also names its entry in the cache
    restricted: bool  # gated or private
    modified: float
    size: int
    imported: str = ""  # "snapshot" or "folder", for as long as it cannot be had again
    packed: bytes | None = None  # the listing, once it has been read from the index
    refs: set[Ref] = field(default_factory=set)  # that lead here

    @property
    def repo(self) -> str:
        return self.key.partition("@")[0]

    @property
    def commit(self) -> str:
        return self.key.partition("@")[2].partition("+")[0]

    @property
    def is_snapshot(self) -> bool:
        """Whether it lists only the part of its commit that was imported."""
        return "+" in self.key.partition("@")[2]

    @property
    def engine(self) -> str | None:
        return self.repo.rpartition("/")[2] if self.key.startswith(f"/{ENGINES}/") else None

    @property
    def object_path(self) -> tuple[str, ...]:
        return object_path(self.repo)

    @property
    def is_model(self) -> bool:
        return self.key[0] != "/"

    def path(self, file: str = "") -> str:
        """The one spelling of a path in the mount that logs and messages use."""
        folder = self.repo[1:] if self.engine else f"{MODELS}/{self.repo}/{self.commit}"
        folder = "/".join(self.object_path[:-1]) or folder
        return f"{folder}/{file}" if file else folder


@dataclass(eq=False, slots=True)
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
        self.repos: dict[str, dict[str, Revision]] = {}  # by lower-case id, then the key's rest
        self.owners: dict[str, dict[str, None]] = {}  # the keys of `repos`, by their first part
        self.objects = ObjectIndex[Revision](index)
        # A forgotten revision may still be somebody's working directory or bind mount.
        self._alive = weakref.WeakValueDictionary[str, Revision]()
        self.on_restrict: Callable[[str, str, bool], None] = lambda *_: None
        self._unpacked = Unpacked()
        self._index = index
        self._entries = entries
        self._budget = budget
        self._unused = OrderedDict[str, None]()  # keys with no entry, the longest without first
        entries.on_change = self._note_use
        for key, restricted, modified, size, imported in index.read(
            "SELECT key, restricted, modified, size, imported FROM revisions ORDER BY rowid"
        ):
            self._register(Revision(key, bool(restricted), modified, size, imported))
        budget.allow_for_record(index.read("SELECT max(length(listing)) FROM revisions")[0][0] or 0)
        for name, rev, key, newer, checked in index.read(
            "SELECT name, rev, revision, newer, checked FROM refs"
        ):
            if revision := self.revisions.get(key):
                self._register_ref(Ref(name, rev, revision, checked, newer))

    def listing(self, revision: Revision) -> Listing:
        return self._unpacked.get(revision.key, self.packed(revision))

    def ref(self, name: str, rev: str) -> Ref | None:
        return self.refs.get(name.lower(), {}).get(rev)

    def knows(self, name: str) -> bool:
        return name.lower() in self.refs or name.lower() in self.repos

    def named(self, name: str) -> list[Revision]:
        """Every revision of the repo that this name, present or old, leads to.

        Of those of one commit, the first is the one to serve.
        """
        refs = self.refs.get(name.lower(), {}).values()
        ids = dict.fromkeys([name.lower(), *(ref.revision.repo.lower() for ref in refs)])
        found = [revision for repo in ids for revision in self.repos.get(repo, {}).values()]
        found.sort(key=lambda r: (not r.imported, not r.refs, r.is_snapshot))
        return found

    def pinned(self, revisions: Iterable[Revision]) -> dict[Revision, Entry]:
        entries = self._entries.by_key
        return {it: entry for it in revisions if (entry := entries.get(it.key)) and entry.pinned}

    async def add(
        self, key: str, restricted: bool, modified: float, listing: Listing, imported: str = ""
    ) -> Revision:
        """Remember a revision, or replace its listing with one that withholds no hashes."""
        packed = listing.pack()
        room = 4 * len(packed) + 4096  # in the index, its log, a record and that one's draft
        # A look at a name evicts nothing for a disk that others have filled.
        with self._budget.promised(room, disk=False):
            self._budget.allow_for_record(len(packed))
            known = self.revisions.get(key) or self._alive.get(key)
            revision = known or Revision(key, restricted, modified, listing.size)
            revision.packed, revision.size, revision.imported = packed, listing.size, imported
            self._unpacked.put(key, packed, listing)
            if key not in self.revisions:  # it has had no news since it was forgotten
                revision.restricted = restricted
            self._prune()
            self._store(revision)
            if room > 1 << 16:
                with suppress(ModelfsError):  # the index has said that its disk takes no writes
                    await self._index.flush()
        return revision

    def revive(
        self, key: str, restricted: bool, modified: float, size: int, packed: bytes
    ) -> Revision:
        """A revision that the last daemon gave to the kernel, whether or not the index has it."""
        found = self.revisions.get(key)
        return found or self._alive.setdefault(
            key, Revision(key, restricted, modified, size, packed=packed)
        )

    def release(self, revision: Revision) -> None:
        """Let an import be evicted, now that its files can be had elsewhere."""
        if revision.imported and revision.key in self.revisions:
            revision.imported = ""
            self._entries.mark_imported(revision.key, False)
            self._store(revision)

    def keep(self, revision: Revision) -> None:
        """Remember again a revision that is in use after it was forgotten."""
        if revision.key not in self.revisions:
            self._prune()
            self._store(revision)

    def restrict(self, repo: str, commit: str, restricted: bool) -> None:
        """A private repo closes all its commits. A public one opens only the commit that was seen,
        since its history may have been rewritten, or its name taken again."""
        known = self.repos.get(repo.lower(), {}).values()
        for revision in known:
            opens = revision.commit == commit and not revision.imported  # it may be another's
            if opens or (restricted and revision.imported != "folder"):
                self.restrict_one(revision, restricted)
        if restricted or not any(r.imported and r.commit == commit for r in known):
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
        self._alive[revision.key] = self.revisions.pop(revision.key)
        self._note_use(revision.key)
        self._unpacked.drop(revision.key)
        if revision.is_model:
            _remove(self.repos, repo := revision.repo.lower(), revision.key.partition("@")[2])
            if repo not in self.repos:
                _remove(self.owners, repo.partition("/")[0], repo)
        elif path := revision.object_path:
            self.objects.remove(path, revision)
        if revision.imported:
            self._entries.mark_imported(revision.key, False)
        while revision.refs:
            ref = revision.refs.pop()
            _remove(self.refs, ref.name, ref.rev)
        self._index.write("DELETE FROM refs WHERE revision = ?", revision.key)
        self._index.write("DELETE FROM revisions WHERE key = ?", revision.key)

    def packed(self, revision: Revision) -> bytes:
        if revision.packed is None:
            query = "SELECT listing FROM revisions WHERE key = ?"
            revision.packed = bytes(self._index.read(query, revision.key)[0][0])
        return revision.packed

    def _register(self, revision: Revision) -> None:
        self.revisions[revision.key] = revision
        if revision.imported:
            self._entries.mark_imported(revision.key, True)
        self._note_use(revision.key)
        repo, _, version = revision.key.partition("@")
        if repo[0] != "/":
            self.repos.setdefault(repo := repo.lower(), {})[version] = revision
            self.owners.setdefault(repo.partition("/")[0], {})[repo] = None
        elif path := object_path(repo):
            self.objects.add(path, revision)

    def _register_ref(self, ref: Ref) -> None:
        of_name = self.refs.setdefault(ref.name, {})
        if replaced := of_name.get(ref.rev):
            replaced.revision.refs.discard(replaced)
        of_name[ref.rev] = ref
        ref.revision.refs.add(ref)

    def _store(self, revision: Revision) -> None:
        self._register(revision)
        key, packed = revision.key, self.packed(revision)
        facts = revision.restricted, revision.modified, revision.size, revision.imported
        row = key, *facts, seal(key.encode(), packed), packed
        self._index.write("INSERT OR REPLACE INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?)", *row)

    def _note_use(self, key: str) -> None:
        if key in self.revisions and key not in self._entries.by_key:
            self._unused[key] = None
        else:
            self._unused.pop(key, None)

    def _prune(self) -> None:
        while len(self._unused) > MAX_UNUSED:
            self.forget(self.revisions[next(iter(self._unused))])


def _remove(table: dict[str, dict[str, Any]], outer: str, inner: str) -> None:
    del table[outer][inner]
    if not table[outer]:
        del table[outer]
