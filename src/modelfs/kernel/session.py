"""One daemon's time on a mount: sets the parts of the FUSE side going."""

from contextlib import suppress

import pyfuse3
import trio

from modelfs.kernel.attributes import Attributes
from modelfs.kernel.callers import Callers
from modelfs.kernel.connection import Connection
from modelfs.kernel.folders import Folders
from modelfs.kernel.handles import Handles
from modelfs.kernel.nodes import Nodes
from modelfs.kernel.operations import Operations
from modelfs.kernel.passthrough import Passthrough
from modelfs.kernel.reads import Reads
from modelfs.kernel.relay import Relay
from modelfs.kernel.shortcut import Shortcut
from modelfs.tree.root import Tree

_MAX_TASKS = 100_000  # each waiting caller holds one, and pyfuse3's default is 99


class Session:
    """Also the relay's hooks."""

    def __init__(self, tree: Tree, connection: Connection, nursery: trio.Nursery) -> None:
        journal, facts = connection.journal, connection.facts
        self.unmounted = trio.Event()
        self._token = trio.lowlevel.current_trio_token()
        relay, callers = Relay(connection.device, journal), Callers()
        self.passthrough = Passthrough(connection, tree.scheduler.config)
        self._nodes = nodes = Nodes(tree.cache.catalog, journal)
        self.handles = handles = Handles(tree, nodes, self.passthrough, connection)
        self.reads = Reads(relay, nodes, handles, callers, tree.failures, nursery)
        folders, attributes = Folders(tree, nodes), Attributes(tree.access, facts.mounted)
        operations = Operations(tree, nodes, handles, folders, attributes, callers, relay.drain)
        shortcut = Shortcut(tree, nodes, handles)
        self.open, self.release = shortcut.open, shortcut.release
        self.release_later = shortcut.release_later
        self.finish_releases = shortcut.finish_releases
        self.read = self.reads.serve
        self.grant, self.granted = handles.grant, handles.granted
        self.commit, nodes.on_forget = nodes.commit, self._forget
        self.begin_listing, self.end_listing = folders.begin, folders.end
        pyfuse3.init(operations, relay.start(self), set())
        nursery.start_soon(relay.carry_replies)
        nursery.start_soon(shortcut.run)
        nursery.start_soon(callers.run)
        nursery.start_soon(pyfuse3.main, 1, _MAX_TASKS)

    def _forget(self, anchor: int) -> None:
        """Its node ids may be given out again, so none of them may still count as open."""
        self.finish_releases()
        self.handles.forget(anchor)

    def has_variants(self) -> bool:
        return bool(self._nodes.variants)

    def disconnected(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.unmounted.set)
