"""The filesystem's pyfuse3 handlers.

LOOKUP never waits long, because a second caller of the same name would sleep in the kernel where
nothing can wake it. A name that only the Hub can explain gets a pending node whose attributes
expire at once, and the wait happens in GETATTR, where each caller arrives on its own.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FUSEError, InodeT, RequestContext, XAttrNameT

from modelfs.cache.catalog import Revision
from modelfs.errors import Absent, ModelfsError, NoSpace, as_error
from modelfs.kernel import callers, wire, xattrs
from modelfs.kernel.attributes import Attributes
from modelfs.kernel.folders import Folders, Lister
from modelfs.kernel.handles import Handles
from modelfs.kernel.nodes import Anchor, Nodes, Stale
from modelfs.listing import ROOT
from modelfs.transfer.reader import Reader
from modelfs.tree.place import Child, Place, TreePath
from modelfs.tree.root import Tree, no_such_file

_REPLY_BYTES = 60_000  # of directory entries, well within a socket's default buffer
_CLOSE_DELAY = 0.1  # close() returns before the daemon hears of it


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(
        self,
        tree: Tree,
        nodes: Nodes,
        handles: Handles,
        folders: Folders,
        attributes: Attributes,
        watcher: callers.Callers,
        drain: Callable[[], None],
    ) -> None:
        self._tree = tree
        self._nodes = nodes
        self._handles = handles
        self._callers = watcher
        self._drain = drain
        self._attributes = attributes
        self._folders = folders

    async def lookup(
        self, parent_inode: InodeT, name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        text = os.fsdecode(name)
        with self._guard(parent_inode, text), self._killable(ctx.pid):
            anchor, item = await self._enter(parent_inode, ctx)
            if anchor.revision:
                attributes = self._in_revision(anchor, anchor.revision, item, text)
            else:
                path = (*anchor.place.path, text)
                try:
                    attributes = self._above_revisions(path, await self._tree.lookup(path, ctx.pid))
                except Absent:
                    return self._attributes.of_absence()
            if attributes.st_ino:
                self._nodes.looked_up(attributes.st_ino)
            else:
                self._tree.failures.log(self._describe(parent_inode, text), no_such_file())
            return attributes

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        for node, count in inode_list:
            with suppress(FUSEError), self._guard(node):
                self._nodes.forget(node, count)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        with self._guard(inode), self._killable(ctx.pid):
            anchor, item = await self._settled(inode, ctx)
            if anchor.place.link:
                return self._attributes.of_link(anchor, len(await self._target(anchor, ctx)))
            if not anchor.revision or item == ROOT:
                return self._attributes.of_anchor(anchor)
            return self._of_item(inode, anchor.revision, item)

    async def readlink(self, inode: InodeT, ctx: RequestContext) -> pyfuse3.FileNameT:
        with self._guard(inode), self._killable(ctx.pid):
            return pyfuse3.FileNameT(await self._target(self._nodes.find(inode)[0], ctx))

    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        folder = self._folders.listers[fh]
        with self._guard(folder.node), self._killable(folder.pid):
            anchor, _ = await self._enter(folder.node, folder)
            folder.may_cache = anchor.revision is not None and not anchor.place.restricted
            room, trusted = _REPLY_BYTES, not anchor.revision and self._trusts(folder)
            for offset, child in await self._folders.names(folder.node, start_id, trusted):
                if not (attributes := self._listed(folder.node, child)):
                    continue
                encoded = pyfuse3.FileNameT(os.fsencode(child.name))
                room -= 160 + len(encoded)
                if room < 0 or not pyfuse3.readdir_reply(token, encoded, attributes, offset):
                    return
                if attributes.st_ino:
                    self._nodes.looked_up(attributes.st_ino)

    async def listxattr(self, inode: InodeT, ctx: RequestContext) -> Sequence[XAttrNameT]:
        with self._guard(inode):
            return [XAttrNameT(name) for name in self._xattrs(inode, ctx)]

    async def getxattr(self, inode: InodeT, name: XAttrNameT, ctx: RequestContext) -> bytes:
        with self._guard(inode):
            if value := self._xattrs(inode, ctx).get(name):
                return value
            raise FUSEError(errno.ENODATA)

    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> pyfuse3.FileInfo:
        with self._guard(inode), self._killable(ctx.pid):
            anchor, item = await self._enter(inode, ctx)
            if not anchor.revision:
                return pyfuse3.FileInfo(FileHandleT(wire.TEXT_HANDLE))
            if not (reader := await self._open(anchor.revision, item, ctx.pid)):
                raise Stale
            return pyfuse3.FileInfo(FileHandleT(self._handles.add(inode, reader, ctx.pid, flags)))

    async def release(self, fh: FileHandleT) -> None:
        if handle := self._handles.by_id.get(fh):
            with self._guard(handle.node.id):
                self._handles.remove(fh)

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        with self._guard(pyfuse3.ROOT_INODE):
            budget, data = self._tree.cache.budget, pyfuse3.StatvfsData()
            data.f_bsize = data.f_frsize = 4096
            data.f_blocks = budget.limit // 4096
            data.f_bfree = max(0, budget.limit - budget.used()) // 4096
            data.f_bavail = budget.available() // 4096
            data.f_namemax = 255
            return data

    async def _open(self, revision: Revision, item: int, pid: int) -> Reader | None:
        tree = self._tree
        known_as = revision.path(tree.listing(revision).items[item].path)
        try:
            try:
                reader = await tree.open(revision, item, pid)
            except NoSpace:
                await trio.sleep(_CLOSE_DELAY)
                tree.cache.mapped.sweep()
                reader = await tree.open(revision, item, pid)
        except ModelfsError as error:
            tree.failures.remember(known_as, error)
            raise
        tree.failures.forget(known_as)
        return reader

    async def _target(self, anchor: Anchor, ctx: RequestContext) -> bytes:
        engine = await self._tree.follow(anchor.place.path, self._trusts(ctx))
        return b"../" * (len(anchor.place.path) - 2) + engine.spec.hash.encode()

    async def _settled(self, node: int, ctx: RequestContext | Lister) -> tuple[Anchor, int]:
        anchor, item = self._nodes.find(node)
        if anchor.pending:
            self._nodes.settle(
                anchor, await self._tree.settle(anchor.place.path, self._trusts(ctx))
            )
        return anchor, item

    async def _enter(self, node: int, ctx: RequestContext | Lister) -> tuple[Anchor, int]:
        """Modes keep others out of a private revision; this holds while the kernel's are stale."""
        anchor, item = await self._settled(node, ctx)
        if self._tree.is_restricted(anchor.place):
            self._tree.require(self._trusts(ctx))
        return anchor, item

    def _xattrs(self, node: int, ctx: RequestContext) -> dict[bytes, bytes]:
        anchor, item = self._nodes.find(node)
        if not anchor.revision or (anchor.place.restricted and not self._trusts(ctx)):
            return {}
        return xattrs.of(self._tree.cache, anchor.revision, item)

    def _trusts(self, ctx: RequestContext | Lister) -> bool:
        return self._tree.access.trusts(ctx.uid, callers.groups(ctx.pid, ctx.gid))

    def _above_revisions(self, path: TreePath, place: Place | None) -> EntryAttributes:
        if place is None:
            return self._attributes.of_anchor(self._nodes.pending(path))
        if place.link:
            return self._attributes.of_link(self._nodes.of(place), 0)
        if place.revision and place.item != ROOT:
            node = self._nodes.file(place.revision, place.item)
            attributes = self._of_item(node, place.revision, place.item)
            attributes.entry_timeout = place.lease
            return attributes
        self._tree.branches.lease(place.name, place.rev)
        return self._attributes.of_anchor(self._nodes.of(place))

    def _in_revision(
        self, anchor: Anchor, revision: Revision, parent: int, name: str
    ) -> EntryAttributes:
        listing = self._tree.listing(revision)
        item = listing.children[parent].get(name)
        if item is None:
            return self._attributes.of_absence()
        node = anchor.node(item) if listing.is_folder(item) else self._nodes.file(revision, item)
        return self._of_item(node, revision, item)

    def _of_item(self, node: int, revision: Revision, item: int) -> EntryAttributes:
        listing = self._tree.listing(revision)
        if listing.is_folder(item):
            return self._attributes.of_folder(node, revision)
        return self._attributes.of_file(node, revision, listing.items[item])

    def _listed(self, folder: int, child: Child) -> EntryAttributes | None:
        """Unlike a lookup, this asks no origin and moves no branch: crawlers change nothing."""
        if child.is_folder is not None:
            return self._attributes.of_type(child.is_folder)
        anchor, item = self._nodes.find(folder)
        if anchor.revision:
            return self._in_revision(anchor, anchor.revision, item, child.name)
        with suppress(ModelfsError):
            if place := self._tree.peek(path := (*anchor.place.path, child.name)):
                return self._above_revisions(path, place)
        return None

    @contextmanager
    def _killable(self, pid: int) -> Iterator[None]:
        with self._callers.watch(pid) as scope:
            yield
        if scope.cancelled_caught:
            raise FUSEError(errno.EINTR)

    @contextmanager
    def _guard(self, node: int, name: str = "") -> Iterator[None]:
        """Any exception but FUSEError would end pyfuse3's loop, and the mount with it."""
        try:
            yield
        except FUSEError:
            raise
        except Stale:
            raise FUSEError(errno.ESTALE) from None
        except Exception as exception:
            error = as_error(exception)
            self._tree.failures.log(self._describe(node, name), error)
            raise FUSEError(error.errno) from None
        finally:
            self._drain()

    def _describe(self, node: int, name: str) -> str:
        try:
            anchor, item = self._nodes.find(node)
            if not anchor.revision:
                return "/".join((*anchor.place.path, name)).strip("/")
            path = self._tree.listing(anchor.revision).items[item].path
            return anchor.revision.path(f"{path}/{name}".strip("/"))
        except Exception:
            return f"node {node}"
