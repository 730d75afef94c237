"""Lists folders. They have no handles, so the kernel lists what it has cached on its own.

An offset is `pass (30 bits) | position (32)`. One pass over a folder that may change keeps the
page of names that it has reached. A revision's folders never change, and have only pass 0.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from modelfs.kernel.nodes import Nodes
from modelfs.kernel.wire import PAST_THE_END
from modelfs.recent import Recent
from modelfs.tree.place import Child, Page
from modelfs.tree.root import Tree

_DOTS = [Child(".", True), Child("..", True)]
_PASS_SHIFT = 32
_FIT_ONE_REPLY = 9  # names of any length; such a pass keeps nothing, and the relay ends it
_KEEP_PASS = 600  # seconds; after that, as after a restart, it is paged again from the start


@dataclass(slots=True)
class Lister:
    """Who asks. pyfuse3 does not say, so the relay notes it under the request's number."""

    node: int
    uid: int
    gid: int
    pid: int
    may_cache: bool = False  # everybody gets this answer, for good


class Folders:
    def __init__(self, tree: Tree, nodes: Nodes) -> None:
        self.listers: dict[int, Lister] = {}
        self._tree = tree
        self._nodes = nodes
        self._passes = Recent[tuple[int, int, bool], tuple[int, Page]](1024)

    def begin(self, request: int, node: int, uid: int, gid: int, pid: int) -> None:
        self.listers[request] = Lister(node, uid, gid, pid)

    def end(self, request: int) -> bool:
        """Whether the kernel may keep the answer."""
        return self.listers.pop(request).may_cache

    async def names(self, node: int, offset: int, trusted: bool) -> Iterator[tuple[int, Child]]:
        """From this offset to the end of its page, each with the offset of the next."""
        number, start = divmod(offset, 1 << _PASS_SHIFT)
        if not offset and not self._nodes.find(node)[0].revision:
            number = secrets.randbits(30)
        key = node, number, trusted
        first, page = self._passes.get(key) or (0, None)
        if not page or start < first:
            page = await self._page(node, trusted, None)
            first, page = 0, Page([*_DOTS, *page.children], page.cursor)
        while start >= (end := first + len(page.children)) and page.cursor is not None:
            first, page = end, await self._page(node, trusted, page.cursor)
        if number and not offset and page.cursor is None and end <= _FIT_ONE_REPLY:
            offsets = [*(number << _PASS_SHIFT | at for at in range(1, end)), PAST_THE_END]
            return zip(offsets, page.children, strict=True)
        if start < end:
            self._passes.put(key, (first, page), _KEEP_PASS)
        else:
            self._passes.drop(key)
        children = page.children
        return ((number << _PASS_SHIFT | at + 1, children[at - first]) for at in range(start, end))

    async def _page(self, node: int, trusted: bool, cursor: object) -> Page:
        anchor, item = self._nodes.find(node)
        if anchor.revision:
            return Page.of(list(self._tree.listing(anchor.revision).children[item]))
        return await self._tree.children(anchor.place.path, trusted, cursor)
