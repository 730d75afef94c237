"""Opens and closes cached files in the relay's threads, sparing the trip through pyfuse3.

All state belongs to the event loop. The loop holds a lock except while it sleeps, and a thread
that has this lock may do whatever a task could do between two awaits, bar touching trio itself.
"""

import logging
import threading
from collections import deque

import trio

from modelfs.errors import as_error
from modelfs.kernel.callers import groups
from modelfs.kernel.handles import Handles
from modelfs.kernel.nodes import Nodes, Stale
from modelfs.tree.root import Tree

log = logging.getLogger(__name__)

_RELEASE_DELAY = 0.02  # seconds
_PATIENCE = 0.001  # served reads queue behind a thread that waits here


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
        self._token = trio.lowlevel.current_trio_token()
        self._released = deque[int]()
        self._news, self._announced = trio.Event(), False

    def open(self, node: int, uid: int, gid: int, pid: int, flags: int) -> int | None:
        """The handle, or None to leave this open to pyfuse3."""
        if not self._lock.acquire(timeout=_PATIENCE):
            return None
        try:
            anchor, item = self._nodes.find(node)
            revision, access = anchor.revision, self._tree.access
            if not revision or (revision.restricted and not access.trusts(uid, groups(pid, gid))):
                return None
            if not (reader := self._tree.files.open_cached(revision, item, pid)):
                return None
            return self._handles.add(node, reader, pid, flags)
        except Stale:
            raise
        except Exception:  # it will happen again there, and get its words
            return None
        finally:
            self._lock.release()

    def release(self, handle_id: int) -> bool:
        """False leaves it to pyfuse3. Ranks open the same files together, so the work is put off:
        it stays out of their way, and the node is still set up when the next one comes."""
        handle = self._handles.by_id.get(handle_id)
        if not handle or not self._handles.is_final(handle.node):
            return False
        self.release_later(handle_id)
        return True

    def release_later(self, handle_id: int) -> None:
        self._handles.withdraw(handle_id)
        self._released.append(handle_id)
        if not self._announced:
            self._announced = True
            self._token.run_sync_soon(lambda: self._news.set())

    async def run(self) -> None:
        while True:
            await self._news.wait()
            await trio.sleep(_RELEASE_DELAY)
            self._news, self._announced = trio.Event(), False
            self.finish_releases()

    def finish_releases(self) -> None:
        while self._released:
            try:
                self._handles.remove(self._released.popleft())
            except Exception as error:
                log.warning("closing a file failed: %s", as_error(error))
