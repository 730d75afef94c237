"""Open files: whether each is passed through or served, and which copy its bytes came from."""

import itertools
import os
from contextlib import suppress
from io import FileIO
from pathlib import Path

from modelfs.cache.blob import Blob, blocks_of
from modelfs.digest import Digest
from modelfs.errors import Corrupt
from modelfs.journal import Notes
from modelfs.kernel import wire
from modelfs.kernel.connection import Connection
from modelfs.kernel.nodes import Nodes, Stale, anchor_of, inode_number
from modelfs.kernel.opens import Handle, HandleNote, NodeNote, OpenNode
from modelfs.kernel.passthrough import Passthrough
from modelfs.transfer.reader import Reader
from modelfs.tree.root import Tree


class Handles:
    def __init__(
        self, tree: Tree, nodes: Nodes, passthrough: Passthrough, connection: Connection
    ) -> None:
        self.by_id: dict[int, Handle] = {}
        self._tree = tree
        self._nodes = nodes
        self._passthrough = passthrough
        major, minor = map(int, connection.facts.number.split(":"))
        self._lock_prefix = f" {major:02x}:{minor:02x}:"
        self._open: dict[int, OpenNode] = {}
        self._unchecked: dict[int, Blob] = {}  # closed nodes whose pages came from a partial file
        self._sent_away: set[int] = set()
        self._ids = itertools.count(1 + int.from_bytes(os.urandom(7)))  # no earlier daemon's
        self._node_notes: Notes[int, NodeNote] = connection.journal.notes("open", NodeNote)
        self._notes: Notes[int, HandleNote] = connection.journal.notes("handles", HandleNote)
        tree.cache.store.on_discard = self._spoil
        self._take_over()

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
            node.bad_pages |= blob is not None and blob.replaces_bad
        elif not is_retry and self._is_outdated(node, whole, flags):
            self._nodes.retire(node_id)
            self._sent_away.add(pid)
            raise Stale
        elif node.spoiled:
            raise _spoiled()
        return node

    def grant(self, handle_id: int, request: int) -> tuple[int, int]:
        """The flags and backing id for the kernel, which has the handle from here on."""
        handle = self.by_id[handle_id]
        node = handle.node
        self._notes.put(handle_id, HandleNote(node.id, handle.pid, request))
        if node.backing:
            return wire.NOFLUSH | wire.OPEN_PASSTHROUGH, node.backing
        return wire.NOFLUSH | (0 if node.bad_pages else wire.KEEP_CACHE), 0

    def granted(self) -> dict[int, int]:
        """Handles, by the request that asked for each."""
        return {note.request: key for key, note in self._notes.read().items()}

    def is_final(self, node: OpenNode) -> bool:
        """Whether a fresh open of the file would be read in the same way as this node is."""
        served = not self._passthrough.enabled and node.source is not None and node.source.verified
        return served or bool(node.backing)

    def withdraw(self, handle_id: int) -> None:
        """The kernel has let go of it. Any thread may say so, ahead of `remove`."""
        self._notes.drop(handle_id)

    def remove(self, handle_id: int) -> None:
        self.withdraw(handle_id)
        handle = self.by_id.pop(handle_id)
        handle.closed = True
        handle.node.handles -= 1
        if not handle.node.handles:
            self._last_close(handle)
        handle.reader.close()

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
        blocks, blob = blocks_of(offset, size), None
        if not handle.closed:
            blob = await handle.reader.read(blocks, lambda: node.spoiled or handle.closed)
        if blob:
            node.read_from(blob)
            self._node_notes.put(node.id, node.note())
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
        self._node_notes.put(node_id, node.note())
        return node

    def _last_close(self, handle: Handle) -> None:
        node, file = handle.node, handle.reader.file
        del self._open[node.id]
        if node.backing:
            self._passthrough.close(node.backing)
            self._tree.cache.mapped.keep(file.entry, file.digest, file.path, handle.pid)
        if node.file:  # the kernel releases a handle only after its last read
            node.file.close()
        if node.bad_pages:  # no read has shown that an open reached the kernel, and dropped them
            self._remember(node.id, _lost(file.digest))
        elif node.source and node.unchecked:
            self._remember(node.id, node.source)
        else:
            self._node_notes.drop(node.id)

    def _remember(self, node_id: int, source: Blob) -> None:
        self._unchecked[node_id] = source
        self._node_notes.put(node_id, OpenNode(node_id, source=source).note())

    def forget(self, anchor: int) -> None:
        """The kernel has let go of its nodes, and of their pages."""
        for number in [number for number in self._unchecked if anchor_of(number) == anchor]:
            del self._unchecked[number]
            self._node_notes.drop(number)

    def _spoil(self, blob: Blob) -> None:
        """An unchecked copy is about to go. The next daemon could take another for it."""
        sources = {number: node.source for number, node in self._open.items()} | self._unchecked
        for number, source in sources.items():
            if source is blob:
                node = self._open.get(number) or OpenNode(number)
                node.file = None  # or its handles would keep the space
                self._node_notes.put(number, NodeNote(node.backing, True, True, False))

    def _take_over(self) -> None:
        """Hold again what was open, and finish the closes that the last daemon had begun."""
        notes = self._node_notes.read()
        self._passthrough.close_strays({note.backing for note in notes.values()})
        for handle_id, opened in self._notes.read().items():
            if not self._reopen(handle_id, opened, notes[opened.node]):
                self.withdraw(handle_id)
        for number in notes.keys() - self._open.keys():
            note, digest = notes[number], self._digest(number)
            if note.backing and self._reopen(0, HandleNote(number, 0, 0), note):
                self.remove(0)
            elif note.backing:
                self._passthrough.close(note.backing)
                self._node_notes.drop(number)
            elif digest and (source := self._source(digest, note, closed=True)):
                self._remember(number, source)
            else:
                self._node_notes.drop(number)

    def _digest(self, node_id: int) -> Digest | None:
        """None if the kernel has forgotten the node, and its pages with it."""
        with suppress(Stale):
            anchor, item = self._nodes.find(node_id)
            if anchor.revision:
                return self._tree.listing(anchor.revision).items[item].digest
        return None

    def _source(self, digest: Digest, note: NodeNote, *, closed: bool) -> Blob | None:
        """The unchecked copy that the node's pages came from, if any."""
        blob = self._tree.cache.store.intact(digest)
        if note.spoiled or (note.unchecked and not blob) or (note.bad_pages and closed):
            return _lost(digest)
        return blob if blob and note.unchecked and not blob.verified else None

    def _reopen(self, handle_id: int, opened: HandleNote, note: NodeNote) -> bool:
        reader = None
        with suppress(Stale):
            anchor, item = self._nodes.find(opened.node)
            reader = anchor.revision and self._tree.files.reopen(anchor.revision, item, opened.pid)
        if not reader:
            return False
        if not (node := self._open.get(opened.node)):
            node = OpenNode(opened.node, backing=note.backing, bad_pages=note.bad_pages)
            self._open[node.id] = node
            source = self._source(reader.file.digest, note, closed=False)
            whole = self._tree.cache.store.complete(reader.file.digest)
            if source and source.discarded:
                node.source = source
                self._node_notes.put(node.id, node.note())
            elif node.backing:
                node.source = whole
            elif blob := source or whole:
                node.read_from(blob)
        node.handles += 1
        self.by_id[handle_id] = Handle(node, reader, reader.file.digest.size, opened.pid)
        return True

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


def _lost(digest: Digest) -> Blob:
    """Stands for a copy that was thrown away unchecked."""
    blob = Blob.partial(digest, "", b"")
    blob.discarded = True
    return blob


def _spoiled() -> Corrupt:
    return Corrupt(
        "the file failed its digest check after this handle had read from it",
        "open it again, as it is fetched afresh",
    )
