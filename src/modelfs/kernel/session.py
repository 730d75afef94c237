"""One mount, from the kernel's INIT to the unmount."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyfuse3
import trio

from modelfs import mounts
from modelfs.kernel import device
from modelfs.kernel.callers import Callers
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

    def __init__(self, tree: Tree, connection: int, number: str, nursery: trio.Nursery) -> None:
        config = tree.scheduler.config
        self.ended = trio.Event()
        self._token = trio.lowlevel.current_trio_token()
        relay, callers = Relay(connection), Callers()
        offered = relay.handshake(_stack_depth(config.cache_dir) if config.passthrough else 0)
        device.raise_read_ahead(number)
        sample = config.cache_dir / "FORMAT"
        self.passthrough = Passthrough(connection, config.passthrough, offered, sample)
        self._nodes = Nodes(tree.cache)
        self.handles = Handles(self._nodes, self.passthrough, tree.cache.mapped, number)
        self.reads = Reads(relay, self.handles, callers, tree.failures, nursery)
        operations = Operations(tree, self._nodes, self.handles, callers, relay.drain)
        shortcut = Shortcut(tree, self._nodes, self.handles)
        self.open, self.release = shortcut.open, shortcut.release
        self.read = self.reads.serve
        self.open_reply = self.handles.open_reply
        self.opendir_flags = operations.opendir_flags
        pyfuse3.init(operations, relay.start(self), set())
        nursery.start_soon(relay.carry_replies)
        nursery.start_soon(shortcut.run)
        nursery.start_soon(callers.run)
        nursery.start_soon(pyfuse3.main, 1, _MAX_TASKS)

    def has_variants(self) -> bool:
        return bool(self._nodes.variants)

    def disconnected(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.ended.set)


@contextmanager
def mounted(point: Path, source: str, tree: Tree, nursery: trio.Nursery) -> Iterator[Session]:
    connection = device.mount(point, source)
    try:
        number = next(mount.device for mount in mounts.all_mounts() if mount.source == source)
        yield Session(tree, connection, number, nursery)
    finally:
        if (top := mounts.mount_holding(point)) and top.source == source:
            device.unmount(point)


def _stack_depth(cache_dir: Path) -> int:
    """The kernel allows two layers. Take only one if we can, so an overlay fits on top."""
    below = mounts.mount_holding(cache_dir)
    return 2 if below and below.fs_type == "overlay" else 1
