"""Node ids, and what each means for as long as the kernel holds it, across restarts too.

An id is `anchor (40 bits) | item (20) | variant (4)`. An anchor is a place in the tree. An item
is a number in its revision's listing, so files need no table. A file has the same anchor under
every spelling of its revision, and so one inode. Ids are hashes, so they outlast a remount.

The kernel lets a node be either passed through or served, and caches its pages, so a file moves
on to its next variant when one of these must change under open handles. `st_ino` leaves the
variant out.

A `find` leaves the kernel with several anchors for each revision. So that readers do not wait for
them all, those of the last daemon stay in the journal until their id or their place is asked for.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import xxhash

from modelfs.cache.catalog import Catalog, Revision
from modelfs.journal import Journal, Notes
from modelfs.tree.place import FOREVER, Place, TreePath

ROOT_ID = 1
VARIANTS = 16
_ITEM_SHIFT, _ANCHOR_SHIFT = 4, 24

_Key = tuple[TreePath, str, bytes | None]


def inode_number(node: int) -> int:
    return node if node == ROOT_ID else node - node % VARIANTS


def anchor_of(node: int) -> int:
    return node >> _ANCHOR_SHIFT


class Stale(Exception):
    """The kernel should look the path up again."""


@dataclass(eq=False, slots=True)
class Anchor:
    id: int
    place: Place  # its path is empty for the anchor of a revision's files
    pending: bool = False  # the origin has yet to say what the path is
    lookups: int = 0  # that the kernel holds, over all its nodes

    @property
    def revision(self) -> Revision | None:
        return self.place.revision

    def node(self, item: int = 0) -> int:
        return self.id << _ANCHOR_SHIFT | item << _ITEM_SHIFT or ROOT_ID


class _Note(msgspec.Struct, array_like=True, gc=False):
    path: tuple[bytes, ...]
    pending: bool
    text: bytes | None
    link: bool
    private: bool
    lease: float
    # Key, privacy, time, size and listing: somebody may still be inside one that was removed.
    revision: tuple[str, bool, float, int, bytes] | None


def _key(place: Place) -> _Key:
    return place.path, place.revision.key if place.revision else "", place.text


def _id(place: Place, taken: int = 0) -> int:
    """A folder's id goes by its path, as it may be needed before its revision is known."""
    wanted = ascii(place.path if place.path and not place.is_file else _key(place))
    return xxhash.xxh3_64_intdigest(wanted.encode(), seed=taken) >> _ANCHOR_SHIFT


class Nodes:
    def __init__(self, catalog: Catalog, journal: Journal) -> None:
        self.on_forget: Callable[[int], None] = lambda _: None  # an anchor's id
        self._catalog = catalog
        self._notes: Notes[int, _Note] = journal.notes("anchors", _Note)
        self._counts: Notes[int, int] = journal.notes("lookups", int)
        self._variant_notes: Notes[int, int] = journal.notes("variants", int)
        # Anchors whose first id was taken, so that their place does not lead to them.
        self._displaced: Notes[int, bool] = journal.notes("displaced", bool)
        self._by_id: dict[int, Anchor] = {}
        self._by_key: dict[_Key, Anchor] = {}
        self._pending: dict[TreePath, Anchor] = {}
        self._changed: set[Anchor] = set()
        self.variants = self._variant_notes.read()
        self._add(Anchor(0, Place((), lease=FOREVER)))
        for number in self._notes.keys() - self._counts.keys():
            self._notes.drop(number)
        for number in list(self._displaced.keys()):
            if anchor := self._anchor(number):
                self._anchor(_id(anchor.place))
                self._add(anchor)  # of two for one place, it is the later
            else:
                self._displaced.drop(number)
        # One that is forgotten before its anchor is read must keep the news that it has had.
        self._inherited = list(catalog.revisions.values()) if self._notes.keys() else []
        self._prune_variants()

    def find(self, node: int) -> tuple[Anchor, int]:
        """The node's anchor and item."""
        if anchor := self._anchor(anchor_of(node)):
            return anchor, node % (1 << _ANCHOR_SHIFT) >> _ITEM_SHIFT
        raise Stale

    def text(self, node: int) -> bytes:
        """Of a file that we make up. This changes nothing, so the relay's threads may call it."""
        if anchor := self._by_id.get(number := anchor_of(node)):
            return anchor.place.text or b""
        if number not in self._notes:
            raise Stale
        return self._notes.get(number).text or b""

    def of(self, place: Place) -> Anchor:
        """The anchor of anything but a revision's file."""
        if _key(place) not in self._by_key:
            self._anchor(_id(place))
        if (anchor := self._pending.get(place.path)) and not place.is_file:
            self.settle(anchor, place)
            return anchor
        if anchor := self._by_key.get(_key(place)):
            earlier, anchor.place = anchor.place, place
            if earlier.private != place.private:
                self._note(anchor)
            return anchor
        return self._new(place)

    def pending(self, path: TreePath) -> Anchor:
        """It is taken for a folder meanwhile."""
        self._anchor(_id(place := Place(path, lease=0)))
        return self._pending.get(path) or self._new(place, pending=True)

    def settle(self, anchor: Anchor, place: Place) -> None:
        if place.is_file:
            raise Stale
        if self._by_id.get(anchor.id) is not anchor:  # the kernel has forgotten it meanwhile
            raise Stale
        if anchor.pending:
            del self._pending[anchor.place.path]
            anchor.pending, anchor.place = False, place
            self._add(anchor)
            self._note(anchor)

    def file(self, revision: Revision, item: int) -> int:
        anchor = self._by_key.get(((), revision.key, None)) or self.of(Place((), revision))
        node = anchor.node(item)
        return node + self.variants.get(node, 0)

    def retire(self, node: int) -> None:
        """Have the next lookup of this file return another node."""
        base = inode_number(node)
        if self.variants.get(base, 0) == node - base:
            self.variants[base] = (node - base + 1) % VARIANTS
            self._variant_notes.put(base, self.variants[base])

    def looked_up(self, node: int) -> None:
        anchor = self._by_id[anchor_of(node)]
        anchor.lookups += 1
        self._changed.add(anchor)

    def forget(self, node: int, count: int) -> None:
        if anchor := self._anchor(anchor_of(node)):
            anchor.lookups -= count
            self._changed.add(anchor)

    def commit(self) -> None:
        """Call before the kernel hears of a node. A crash then leaves no count too low."""
        while self._changed:
            anchor = self._changed.pop()
            if not anchor.id:
                continue
            if anchor.lookups <= 0:
                self._remove(anchor)
                continue
            if anchor.id not in self._notes:
                if anchor.id != _id(anchor.place):
                    self._displaced.put(anchor.id, True)
                self._note(anchor)
            self._counts.put(anchor.id, anchor.lookups)

    def _anchor(self, number: int) -> Anchor | None:
        if number not in self._by_id and number in self._notes:
            note = self._notes.get(number)
            self._add(Anchor(number, self._place(note), note.pending, self._counts.get(number)))
        return self._by_id.get(number)

    def _new(self, place: Place, pending: bool = False) -> Anchor:
        number = 0
        while self._anchor(number):
            number = _id(place, number)
        self._changed.add(anchor := Anchor(number, place, pending))
        return self._add(anchor)

    def _add(self, anchor: Anchor) -> Anchor:
        self._by_id[anchor.id] = anchor
        if anchor.pending:
            self._pending[anchor.place.path] = anchor
        else:
            self._by_key[_key(anchor.place)] = anchor
        return anchor

    def _remove(self, anchor: Anchor) -> None:
        self._counts.drop(anchor.id)
        self._notes.drop(anchor.id)
        self._displaced.drop(anchor.id)
        del self._by_id[anchor.id]
        if anchor.pending:
            del self._pending[anchor.place.path]
        elif self._by_key.get(key := _key(anchor.place)) is anchor:
            del self._by_key[key]
        if anchor.revision and not anchor.place.path:
            self._prune_variants()
            self.on_forget(anchor.id)

    def _prune_variants(self) -> None:
        for base in [base for base in self.variants if not self._anchor(anchor_of(base))]:
            del self.variants[base]
            self._variant_notes.drop(base)

    def _note(self, anchor: Anchor) -> None:
        place, facts = anchor.place, None
        if it := place.revision:
            facts = it.key, it.restricted, it.modified, it.size, self._catalog.packed(it)
        path = tuple(map(os.fsencode, place.path))
        note = _Note(
            path, anchor.pending, place.text, place.link, place.private, place.lease, facts
        )
        self._notes.put(anchor.id, note)

    def _place(self, note: _Note) -> Place:
        return Place(
            tuple(map(os.fsdecode, note.path)),
            self._catalog.revive(*note.revision) if note.revision else None,
            text=note.text,
            link=note.link,
            private=note.private,
            lease=note.lease,
        )
