"""What `stat` shows, and for how long the kernel may believe it."""

import os
import stat

from pyfuse3 import EntryAttributes, InodeT, ModeT

from modelfs.access import Access
from modelfs.cache.catalog import Revision
from modelfs.kernel.nodes import Anchor
from modelfs.listing import Item
from modelfs.tree.place import FOREVER


class Attributes:
    def __init__(self, access: Access, mounted: float) -> None:
        self._access = access
        self._gid = os.getegid() if access.gid is None else access.gid
        self._mounted = mounted

    def of_anchor(self, anchor: Anchor) -> EntryAttributes:
        """A private revision's own folder is the door: inside it, modes are as anywhere else."""
        place = anchor.place
        mode = stat.S_IFDIR | 0o755 if place.text is None else stat.S_IFREG | 0o644
        if place.restricted:
            mode &= ~0o077 if self._access.gid is None else ~0o007
        modified = place.revision.modified if place.revision else self._mounted
        return self._make(anchor.node(), mode, len(place.text or b""), modified, place.lease)

    def of_link(self, anchor: Anchor, length: int) -> EntryAttributes:
        """Whether it leads anywhere takes a wait to find out, so each `stat` asks."""
        attributes = self._make(anchor.node(), stat.S_IFLNK | 0o777, length, self._mounted, 0)
        attributes.entry_timeout = anchor.place.lease
        return attributes

    def of_folder(self, node: int, revision: Revision) -> EntryAttributes:
        return self._make(node, stat.S_IFDIR | 0o755, 0, revision.modified, FOREVER)

    def of_file(self, node: int, revision: Revision, item: Item) -> EntryAttributes:
        timeout = FOREVER if item.digest else 0
        return self._make(node, stat.S_IFREG | 0o644, item.size, revision.modified, timeout)

    def of_absence(self) -> EntryAttributes:
        return self._make(0, 0, 0, 0, FOREVER)

    def of_type(self, is_folder: bool) -> EntryAttributes:
        """For a folder's entry that gives the kernel no node."""
        return self._make(0, stat.S_IFDIR if is_folder else stat.S_IFREG, 0, 0, 0)

    def _make(
        self, node: int, mode: int, size: int, modified: float, timeout: float
    ) -> EntryAttributes:
        attributes = EntryAttributes()
        attributes.st_ino = InodeT(node)
        attributes.st_mode = ModeT(mode)
        attributes.st_nlink = 1  # for a folder, this tells find that subfolders are not counted
        attributes.st_uid, attributes.st_gid = self._access.uid, self._gid
        attributes.st_size = size
        attributes.st_blksize = 4096
        attributes.st_blocks = -(-size // 512)
        nanoseconds = int(modified) * 10**9
        attributes.st_atime_ns = attributes.st_mtime_ns = attributes.st_ctime_ns = nanoseconds
        attributes.entry_timeout = attributes.attr_timeout = timeout
        return attributes
