"""The names in the mount, down to a revision's folder. Below that, its listing says the rest."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from modelfs.cache.catalog import Revision
from modelfs.listing import ROOT

TreePath = tuple[str, ...]

LEASE = 1.0  # seconds for which the kernel may go on using what it was told a name means
FOREVER = 365 * 86400


@dataclass(frozen=True, slots=True)
class Place:
    """A folder, unless `item`, `text` or `link` says otherwise."""

    path: TreePath
    revision: Revision | None = None
    name: str = ""  # of the repo, as the path spells it
    rev: str = ""
    item: int = ROOT  # the file of the revision that this is
    text: bytes | None = None  # the content of a small file that we make up
    link: bool = False
    private: bool = False  # closed to outsiders, even with no revision that is
    lease: float = LEASE

    @property
    def is_file(self) -> bool:
        return self.item != ROOT or self.text is not None

    @property
    def restricted(self) -> bool:
        return self.private or (self.revision is not None and self.revision.restricted)


class Child(NamedTuple):
    name: str
    # None: `peek` knows it, and the kernel is told all. Else the kernel gets no more than this,
    # and looks the name up if it must, so that a huge folder costs no memory.
    is_folder: bool | None = None


class Page(NamedTuple):
    children: list[Child]
    cursor: object = None  # asks for the next page; None after the last

    @classmethod
    def of(cls, names: list[str]) -> Page:
        return cls([Child(name) for name in names])


class View(Protocol):
    """One top-level folder. Each path starts with its name, and each parent is a folder."""

    def peek(self, path: TreePath) -> Place | None:
        """The place as it is now, with no wait. None if it must be asked for or built."""

    async def lookup(self, path: TreePath, peeked: Place | None, pid: int) -> Place | None:
        """What `peek` gave, after whatever is due. Nobody can be killed in this wait: be short."""

    async def settle(self, path: TreePath, trusted: bool) -> Place:
        """Wait for the place. If it is a file, `lookup` must know it for a while afterwards."""

    async def children(self, path: TreePath, trusted: bool, cursor: object) -> Page: ...
