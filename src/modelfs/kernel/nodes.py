"""Node ids that mean the same to the next daemon as to this one.

An id is `anchor (40 bits) | item (20) | variant (4)`. An anchor is a folder down to a revision's
own, and is a row in the index. An item is a number in that revision's listing, so files need no
table. A file has the same anchor under every spelling of its revision, and so one inode.

The kernel lets a node be either passed through or served, and caches its pages, so a file moves
on to its next variant when one of these must change under open handles. `st_ino` leaves the
variant out.
"""

import json
import secrets
from dataclasses import dataclass

import xxhash

from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.tree.place import Place, TreePath

ROOT_ID = 1
VARIANTS = 16
_ITEM_SHIFT, _ANCHOR_SHIFT = 4, 24


def inode_number(node: int) -> int:
    return node if node == ROOT_ID else node - node % VARIANTS


class Stale(Exception):
    """The kernel should look the path up again."""


@dataclass(eq=False, slots=True)
class Anchor:
    id: int
    path: TreePath  # empty for the anchor of a revision's files
    revision: Revision | None
    pending: bool = False  # the origin has yet to say what the path is
    saved: bool = False
    lookups: int = 0  # that the kernel holds, over all its nodes

    @property
    def key(self) -> tuple[TreePath, str]:
        return self.path, self.revision.key if self.revision else ""

    def node(self, item: int = 0) -> int:
        return self.id << _ANCHOR_SHIFT | item << _ITEM_SHIFT or ROOT_ID


class Nodes:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._by_id: dict[int, Anchor] = {}
        self._by_key: dict[tuple[TreePath, str], Anchor] = {}
        self._pending: dict[TreePath, Anchor] = {}
        self.variants: dict[int, int] = {}
        self._add(Anchor(0, (), None, saved=True))
        self._load()

    def _load(self) -> None:
        revisions = self._cache.catalog.revisions
        rows = [
            (number, tuple(json.loads(path)), version)
            for number, path, version in self._cache.index.read("SELECT * FROM anchors")
        ]
        parents = {p[:n] for _, p, version in rows if version in revisions for n in range(len(p))}
        for number, path, version in rows:
            if version in revisions or (not version and path in parents):
                self._add(Anchor(number, path, revisions.get(version), saved=True))
            else:
                self._cache.index.write("DELETE FROM anchors WHERE id = ?", number)

    def find(self, node: int) -> tuple[Anchor, int]:
        """The node's anchor and item."""
        if anchor := self._by_id.get(node >> _ANCHOR_SHIFT):
            return anchor, node % (1 << _ANCHOR_SHIFT) >> _ITEM_SHIFT
        raise Stale

    def folder(self, place: Place) -> Anchor:
        if anchor := self._pending.get(place.path):
            self.settle(anchor, place)
            return anchor
        return self._anchor(place.path, place.revision)

    def pending(self, path: TreePath) -> Anchor:
        """Its id is random, since the same path may come to mean another commit another time."""
        if path not in self._pending:
            anchor = Anchor(self._free_id(secrets.randbits(40)), path, None, pending=True)
            self._pending[path] = self._by_id[anchor.id] = anchor
        return self._pending[path]

    def settle(self, anchor: Anchor, place: Place) -> None:
        if anchor.pending:
            del self._pending[anchor.path]
            anchor.pending, anchor.revision = False, place.revision
            if old := self._by_key.get(anchor.key):
                self._unsave(old)
            self._add(anchor)
            self._save(anchor)

    def file(self, revision: Revision, item: int) -> int:
        node = self._anchor((), revision).node(item)
        return node + self.variants.get(node, 0)

    def retire(self, node: int) -> None:
        """Have the next lookup of this file return another node."""
        base = inode_number(node)
        if self.variants.get(base, 0) == node - base:
            self.variants[base] = (node - base + 1) % VARIANTS

    def looked_up(self, node: int) -> None:
        self._by_id[node >> _ANCHOR_SHIFT].lookups += 1

    def forget(self, node: int, count: int) -> None:
        anchor = self._by_id.get(node >> _ANCHOR_SHIFT)
        if not anchor or not anchor.id:
            return
        anchor.lookups -= count
        if anchor.lookups:
            return
        if anchor.revision and anchor.revision.key not in self._cache.catalog.revisions:
            self._unsave(anchor)
        if not anchor.saved:
            del self._by_id[anchor.id]
            if anchor.pending:
                del self._pending[anchor.path]
            elif self._by_key.get(anchor.key) is anchor:
                del self._by_key[anchor.key]

    def _anchor(self, path: TreePath, revision: Revision | None) -> Anchor:
        key = path, revision.key if revision else ""
        if not (anchor := self._by_key.get(key)):
            wanted = xxhash.xxh3_64_intdigest(json.dumps(key).encode()) >> _ANCHOR_SHIFT
            anchor = self._add(Anchor(self._free_id(wanted), path, revision))
            self._save(anchor)
        return anchor

    def _free_id(self, wanted: int) -> int:
        while wanted in self._by_id:
            wanted = secrets.randbits(40)
        return wanted

    def _add(self, anchor: Anchor) -> Anchor:
        self._by_id[anchor.id] = self._by_key[anchor.key] = anchor
        return anchor

    def _save(self, anchor: Anchor) -> None:
        """Only revisions and the folders above them, as any name at all may be an owner."""
        if not anchor.revision:
            return
        parents = (self._by_key.get((anchor.path[:n], "")) for n in range(1, len(anchor.path)))
        for each in (*parents, anchor):
            if each and not each.saved:
                each.saved = True
                row = each.id, json.dumps(each.path), each.key[1]
                self._cache.index.write("INSERT OR REPLACE INTO anchors VALUES (?, ?, ?)", *row)

    def _unsave(self, anchor: Anchor) -> None:
        if anchor.saved:
            anchor.saved = False
            self._cache.index.write("DELETE FROM anchors WHERE id = ?", anchor.id)
