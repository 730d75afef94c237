"""Holds files that are still mapped after their last close.

With passthrough a mapping refers to the cache's file alone, and the kernel releases the handle at
`close`. A write lease is granted only on a file that nobody else has open, so asking for one tells.
"""

import fcntl
import time
from io import FileIO
from pathlib import Path

import trio

from modelfs.cache.entries import Entries, Hold
from modelfs.cache.store import Store
from modelfs.digest import Digest
from modelfs.journal import Journal, Notes

_LOOK_EVERY = 1  # seconds


def is_open_elsewhere(path: Path | str) -> bool:
    with FileIO(path) as file:  # closing it ends the lease
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:
            return True
    return False


class Mapped:
    def __init__(self, store: Store, entries: Entries, journal: Journal) -> None:
        self._store = store
        self._entries = entries
        self._holds: dict[tuple[str, Digest], Hold] = {}
        self._token: trio.lowlevel.TrioToken | None = None
        self._some = trio.Event()
        self._notes: Notes[str, tuple[str, str, str, int]] = journal.notes(
            "mapped", tuple[str, str, str, int]
        )
        for key, (entry, digest, path, pid) in self._notes.read().items():
            self.keep(entry, Digest(digest), path, pid)
            if (entry, digest) not in self._holds:
                self._notes.drop(key)

    def keep(self, entry: str, digest: Digest, path: str, pid: int) -> None:
        """Call before the last handle lets go of its own hold. The relay's threads may."""
        if (entry, digest) not in self._holds and self._is_mapped(digest):
            if self._token and not self._holds:
                self._token.run_sync_soon(lambda: self._some.set())
            self._holds[entry, digest] = self._entries.hold(entry, digest, path, pid)
            self._notes.put(entry + digest, (entry, str(digest), path, pid))

    def sweep(self) -> None:
        """Let go of what is no longer mapped. Call before any decision that holds affect."""
        for key, hold in list(self._holds.items()):
            if self._is_mapped(hold.digest):
                hold.entry.last_used = time.time()
            else:
                self._entries.release(self._holds.pop(key), touch=False)
                self._notes.drop("".join(key))

    async def run(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        while True:
            if not self._holds:
                self._some = trio.Event()
                await self._some.wait()
            await trio.sleep(_LOOK_EVERY)
            self.sweep()

    def _is_mapped(self, digest: Digest) -> bool:
        blob = self._store.complete(digest)
        try:
            return blob is not None and is_open_elsewhere(blob.path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
