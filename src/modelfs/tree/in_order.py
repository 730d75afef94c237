"""Which small files to fetch ahead of somebody who opens them in the order of their listing."""

import posixpath
from dataclasses import dataclass, field

from modelfs.listing import Item, Listing
from modelfs.recent import Recent
from modelfs.transfer.download import SMALL

_PROOF = 16  # files in a row; a model's settings and tokenizer are fewer
_PAUSE = 30  # seconds between two opens


@dataclass(slots=True)
class _Run:
    """Files that were opened one after another, and the window beyond the last of them."""

    end: int  # the first item past the window
    files: int = 0
    size: int = 0
    suffixes: set[str] = field(default_factory=set)
    files_ahead: int = 0
    size_ahead: int = 0


class InOrder:
    """The window never has more files or more bytes than the run has, nor another kind of file.

    Runs go by position, not by process, so a shell loop is one and two readers are two.
    """

    def __init__(self, widest: int) -> None:
        self._widest = widest
        self._runs = Recent[tuple[str, int], _Run](256)  # by revision, and the item that is next

    def opened(self, key: str, listing: Listing, number: int, *, cold: bool) -> list[Item]:
        """The files that now enter the window. Only a file that is not cached begins a run."""
        if run := self._runs.get((key, number)):
            self._runs.drop((key, number))
        elif cold:
            run = _Run(number)
        else:
            return []
        item, following = listing.items[number], _next_file(listing, number)
        if number < run.end:
            run.files_ahead -= 1
            run.size_ahead -= item.size
        run.end = max(run.end, following)
        if item.size <= SMALL:
            run.files += 1
            run.size += item.size
            run.suffixes.add(_suffix(item))
        leader = self._runs.get((key, following))
        if leader and leader.files >= run.files:
            return []
        self._runs.put((key, following), run, _PAUSE)
        return self._widen(run, listing) if run.files >= _PROOF else []

    def _widen(self, run: _Run, listing: Listing) -> list[Item]:
        width, entering = min(run.files, self._widest), list[Item]()
        if 4 * run.files_ahead > 3 * width:  # a batch costs less than its files one by one
            return []
        while run.files_ahead < width and run.end < len(listing.items):
            item = listing.items[run.end]
            if (
                item.size > min(SMALL, run.size - run.size_ahead)
                or _suffix(item) not in run.suffixes
            ):
                break
            entering.append(item)
            run.files_ahead += 1
            run.size_ahead += item.size
            run.end = _next_file(listing, run.end)
        return entering


def _next_file(listing: Listing, number: int) -> int:
    number += 1
    while listing.is_folder(number):
        number += 1
    return number


def _suffix(item: Item) -> str:
    return posixpath.splitext(item.path)[1].lower()
