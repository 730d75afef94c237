"""Open folders, and the page of names that each has reached."""

from collections.abc import Iterator
from dataclasses import dataclass

from modelfs.journal import Journal, Notes
from modelfs.kernel import wire
from modelfs.kernel.nodes import Nodes
from modelfs.tree.place import Child, Page
from modelfs.tree.root import Tree

DOTS = [Child(".", True), Child("..", True)]


@dataclass(slots=True)
class OpenFolder:
    node: int
    trusted: bool
    pid: int = 0  # that reads it now
    page: Page | None = None
    first: int = 0  # the position of the page's first name


class Folders:
    def __init__(self, tree: Tree, nodes: Nodes, journal: Journal) -> None:
        self._tree = tree
        self._nodes = nodes
        self._notes: Notes[int, tuple[int, bool]] = journal.notes("folders", tuple[int, bool])
        self.by_id = {handle: OpenFolder(*note) for handle, note in self._notes.read().items()}
        self._ids = wire.handle_ids()

    def add(self, node: int, trusted: bool) -> int:
        self.by_id[handle := next(self._ids)] = OpenFolder(node, trusted)
        self._notes.put(handle, (node, trusted))
        return handle

    def remove(self, handle: int) -> None:
        self.by_id.pop(handle, None)
        self._notes.drop(handle)

    def flags(self, handle: int) -> int:
        immutable = self._nodes.find(self.by_id[handle].node)[0].revision
        return wire.CACHE_DIR | wire.KEEP_CACHE if immutable else 0

    def about_to_list(self, handle: int, pid: int) -> None:
        """pyfuse3 does not say who reads a folder, so the relay does, from its thread."""
        if folder := self.by_id.get(handle):
            folder.pid = pid

    async def names(self, folder: OpenFolder, start: int) -> Iterator[tuple[int, Child]]:
        """From this position to the end of its page, each with its position."""
        if not folder.page or start < folder.first:
            first = await self._page(folder, None)
            folder.page, folder.first = Page([*DOTS, *first.children], first.cursor), 0
        while (page := folder.page).cursor is not None:
            if start < (end := folder.first + len(page.children)):
                break
            folder.page, folder.first = await self._page(folder, page.cursor), end
        offset = folder.first
        return (
            (at, page.children[at - offset]) for at in range(start, offset + len(page.children))
        )

    async def _page(self, folder: OpenFolder, cursor: object) -> Page:
        anchor, item = self._nodes.find(folder.node)
        if anchor.revision:
            return Page.of(list(self._tree.listing(anchor.revision).children[item]))
        return await self._tree.children(anchor.place.path, folder.trusted, cursor)
