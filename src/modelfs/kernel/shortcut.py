"""Opens and closes cached files in the relay's threads, sparing the trip through pyfuse3.

All state belongs to the event loop. The loop holds a lock except while it sleeps, and a thread
that has this lock may do whatever a task could do between two awaits, bar touching trio itself.
"""

import threading

import trio

from modelfs.kernel.callers import groups
from modelfs.kernel.handles import Handles
from modelfs.kernel.nodes import Nodes, Stale
from modelfs.tree.root import Tree

_PATIENCE = 0.001  # seconds; served reads queue behind a thread that waits here


class _LoopLock(trio.abc.Instrument):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def before_io_wait(self, timeout: float) -> None:
        self.lock.release()

    def after_io_wait(self, timeout: float) -> None:
        self.lock.acquire()


class Shortcut:
    def __init__(self, tree: Tree, nodes: Nodes, handles: Handles) -> None:
        self._tree = tree
        self._nodes = nodes
        self._handles = handles
        trio.lowlevel.add_instrument(loop := _LoopLock())
        self._lock = loop.lock

    def open(self, node: int, uid: int, gid: int, pid: int) -> tuple[int, int, int] | None:
        """The handle, flags and backing id, or None to leave this open to pyfuse3."""
        if not self._lock.acquire(timeout=_PATIENCE):
            return None
        try:
            anchor, item = self._nodes.find(node)
            revision, access = anchor.revision, self._tree.access
            if not revision or (revision.restricted and not access.trusts(uid, groups(pid, gid))):
                return None
            if not (reader := self._tree.files.open_cached(revision, item, pid)):
                return None
            handle = self._handles.add(node, reader, pid)
            return handle, *self._handles.open_reply(handle)
        except Stale:
            raise
        except Exception:  # it will happen again there, and get its words
            return None
        finally:
            self._lock.release()

    def release(self, handle_id: int) -> bool:
        """False leaves it to pyfuse3."""
        if not self._lock.acquire(timeout=_PATIENCE):
            return False
        try:
            handle = self._handles.by_id.get(handle_id)
            if not handle or handle.reader.is_fetching:
                return False
            self._handles.remove(handle_id)
            return True
        finally:
            self._lock.release()
