"""Open files: whether each is passed through or served, and which copy its bytes came from."""

import itertools
import os
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from modelfs.cache.blob import Blob, blocks_of
from modelfs.cache.mapped import Mapped
from modelfs.errors import Corrupt
from modelfs.kernel import wire
from modelfs.kernel.nodes import Nodes, Stale, inode_number
from modelfs.kernel.passthrough import Passthrough
from modelfs.transfer.reader import Reader


@dataclass(eq=False, slots=True)
class OpenNode:
    """What a node's handles share, as they share its pages in the kernel."""

    id: int
    handles: int = 0
    backing: int | None = None
    source: Blob | None = None  # set once; after `file`, since the relay's threads look
    file: FileIO | None = None
    bad_pages: bool = False  # the kernel may hold pages of a copy that was thrown away

    @property
    def spoiled(self) -> bool:
        """Its readers have seen bytes that will never be checked, or failed the check."""
        return self.source is not None and self.source.discarded and not self.source.verified

    def read_from(self, blob: Blob) -> None:
        if not self.source:
            self.file = blob.open()
            self.source = blob


@dataclass(frozen=True, slots=True)
class Handle:
    node: OpenNode
    reader: Reader
    size: int
    pid: int


class Handles:
    def __init__(self, nodes: Nodes, passthrough: Passthrough, mapped: Mapped, device: str) -> None:
        self.by_id: dict[int, Handle] = {}
        self._nodes = nodes
        self._passthrough = passthrough
        self._mapped = mapped
        major, minor = map(int, device.split(":"))
        self._lock_prefix = f" {major:02x}:{minor:02x}:"
        self._open: dict[int, OpenNode] = {}
        self._unchecked: dict[int, Blob] = {}  # closed nodes whose pages came from a partial file
        self._sent_away: set[int] = set()
        self._ids = itertools.count(int.from_bytes(os.urandom(7)))  # none of an earlier daemon's

    def add(self, node_id: int, reader: Reader, pid: int, flags: int) -> int:
        """Takes the reader over, also when it fails."""
        try:
            node = self._node_for(node_id, reader.blob, pid, flags)
        except BaseException:
            reader.close()
            raise
        node.handles += 1
        self.by_id[handle := next(self._ids)] = Handle(node, reader, reader.file.digest.size, pid)
        return handle

    def _node_for(self, node_id: int, blob: Blob | None, pid: int, flags: int) -> OpenNode:
        whole = blob if blob and blob.verified else None
        # The kernel retries an open once, and cannot look /proc/self/fd/N up again.
        is_retry = pid in self._sent_away
        self._sent_away.discard(pid)
        node = self._open.get(node_id)
        if node is None:
            node = self._open[node_id] = self._first_open(node_id, whole)
        elif not is_retry and self._is_outdated(node, whole, flags):
            self._nodes.retire(node_id)
            self._sent_away.add(pid)
            raise Stale
        elif node.spoiled:
            raise _spoiled()
        return node

    def remove(self, handle_id: int) -> None:
        handle = self.by_id.pop(handle_id)
        node = handle.node
        node.handles -= 1
        if not node.handles:
            del self._open[node.id]
            if node.source and not node.source.verified:
                self._unchecked[node.id] = node.source
            if node.backing:
                self._passthrough.close(node.backing)
                file = handle.reader.file
                self._mapped.keep(file.entry, file.digest, file.path, handle.pid)
            if node.file:  # the kernel releases a handle only after its last read
                node.file.close()
        handle.reader.close()

    def open_reply(self, handle_id: int) -> tuple[int, int]:
        """The flags and backing id for the kernel."""
        node = self.by_id[handle_id].node
        if node.backing:
            return wire.NOFLUSH | wire.OPEN_PASSTHROUGH, node.backing
        return wire.NOFLUSH | (0 if node.bad_pages else wire.KEEP_CACHE), 0

    def ready(self, handle: Handle, offset: int, size: int) -> FileIO | None:
        """The file, if this read needs no wait and is no news. Called from the relay's threads."""
        node = handle.node
        node.bad_pages = False  # an open has finished, and dropped them
        blob = node.source
        if blob and (blob.verified or handle.reader.loading) and blob.has(blocks_of(offset, size)):
            return node.file
        return None

    async def wait(self, handle: Handle, offset: int, size: int) -> FileIO:
        node = handle.node
        if blob := await handle.reader.read(blocks_of(offset, size), lambda: node.spoiled):
            node.read_from(blob)
        if not blob or not node.file:
            raise _spoiled()
        return node.file

    def _first_open(self, node_id: int, whole: Blob | None) -> OpenNode:
        node = OpenNode(node_id)
        earlier = self._unchecked.get(node_id)
        if earlier and earlier.discarded and not earlier.verified:
            node.bad_pages = True
        elif earlier and not earlier.verified:
            node.read_from(earlier)
        if whole:
            node.read_from(whole)
            if self._passthrough.enabled and node.file:
                node.backing = self._passthrough.open(node.file)
        if node.backing:
            node.file = None  # the kernel has its own
        self._unchecked.pop(node_id, None)
        return node

    def _is_outdated(self, node: OpenNode, whole: Blob | None, flags: int) -> bool:
        if node.source and node.source.discarded:
            return True
        if flags & os.O_NOATIME:  # how an overlay opens its lower files, and it cannot look again
            return False
        upgrade = whole is not None and self._passthrough.enabled and not node.backing
        return upgrade and not self._is_locked(node)

    def _is_locked(self, node: OpenNode) -> bool:
        """Locks belong to a node, so a locked file stays on the one that it has."""
        return f"{self._lock_prefix}{inode_number(node.id)} " in Path("/proc/locks").read_text()


def _spoiled() -> Corrupt:
    return Corrupt(
        "the file failed its digest check after this handle had read from it",
        "open it again, as it is fetched afresh",
    )
