"""Publishes what a host with no Hub needs besides content: a listing, and the names for it."""

import posixpath

from msgspec.structs import replace

from modelfs.errors import Corrupt
from modelfs.listing import Item, Listing
from modelfs.shared import copies, layout
from modelfs.shared.layout import Pointer
from modelfs.shared.shelf import Area

HUB_KINDS = ("sha256-", "git-")
_COMPARED = 1000  # the largest of the files that a commit has changed


def read_listing(repo: str, commit: str, area: Area) -> Listing | None:
    record, _ = area.read(layout.listing(repo, commit), layout.Files)
    try:
        return record.listing(*HUB_KINDS) if record else None
    except Corrupt:
        return None


def publish(
    target: Pointer, listing: Listing, names: dict[tuple[str, str], float], area: Area
) -> None:
    """`names` has, for each repo's name and revision's name, when the Hub last confirmed it."""
    stored = read_listing(target.repo, target.commit, area)
    if not stored or stored.files != listing.files:
        area.write(layout.listing(target.repo, target.commit), layout.Files.of(listing))
    for (name, rev), seen in names.items():
        key = layout.pointer(name, rev)
        old, version = area.read(key, Pointer)
        if not old or (rev and _should_move(old, target, seen, listing, area)):
            area.swap(key, replace(target, seen=seen), version)


def withdraw(name: str, revs: list[str], area: Area) -> None:
    for key in (layout.pointer(name, rev) for rev in revs):
        if area.read(key, Pointer)[1]:
            area.store.delete(*area.at(key))


def _should_move(old: Pointer, new: Pointer, seen: float, listing: Listing, area: Area) -> bool:
    """Only forwards, and only when a host that could load the old commit can load the new."""
    if (old.repo, old.commit) == (new.repo, new.commit) or seen <= old.seen:
        return False
    before = read_listing(old.repo, old.commit, area)
    was, now = set(before.files if before else ()), set(listing.files)
    changed = sorted(was - now, key=lambda file: -file.size)[:_COMPARED]
    paths = {file.path for file in changed if _is_there(file, area)}
    renamed = {_family(path) for path in paths - {file.path for file in now}}
    needed = (file for file in now - was if file.path in paths or _family(file.path) in renamed)
    return all(_is_there(file, area) for file in needed if file.size)


def _family(path: str) -> tuple[str, str]:
    """Shards get new names when their number changes."""
    return posixpath.dirname(path), posixpath.splitext(path)[1]


def _is_there(file: Item, area: Area) -> bool:
    return file.digest is not None and copies.find(file.digest, area) is not None
