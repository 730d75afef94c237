"""Chooses what to evict. Pure: it knows neither models nor engines, only groups of files."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence


def choose[Owner, File: Hashable](
    groups: Iterable[tuple[Owner, Sequence[File]]],
    need: int,
    size: Callable[[File], int],
    owners: Callable[[File], int],
) -> tuple[list[tuple[Owner, Sequence[File]]], int]:
    """The first groups that together free `need` bytes, and how much they free.

    A file is freed only when all its owners let go. A group whose going would free nothing stays,
    unless it is empty. If `need` cannot be met, the answer is all that can be freed.
    """
    taken, freed, total = [], set[File](), 0
    released = Counter[File]()
    for owner, files in groups:
        if total >= need:
            break
        taken.append((owner, files))
        for file in files:
            released[file] += 1
            if released[file] == owners(file):
                freed.add(file)
                total += size(file)
    return [group for group in taken if not group[1] or not freed.isdisjoint(group[1])], total
