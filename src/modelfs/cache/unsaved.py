"""What partial files hold beyond what is durable. The page cache outlives a daemon, so the next
one on the same mount fetches no block again, and the digest judges the very bytes that were read.
"""

import os
from collections import defaultdict

from modelfs.cache.blob import Blob
from modelfs.journal import Journal, Notes

_STRETCH = 256  # blocks in a note
_CHECKED = -1
_HIDDEN = 2  # in place of 1, for the block that arrived last


class Unsaved:
    def __init__(self, journal: Journal) -> None:
        self._notes: Notes[str, bytes] = journal.notes("unsaved", bytes)
        self._starts = defaultdict[str, set[int]](set)  # of the notes of each file's name
        # As the last daemon left them. A block that it hid comes last, and so stays hidden.
        self.blocks = defaultdict[str, list[int]](list)
        for key, have in self._notes.read().items():
            name, start = key.split()
            self._starts[name].add(int(start))
            self.blocks[name] += (at for at, here in enumerate(have, int(start)) if here == 1)
            if _HIDDEN in have:  # in the file's last note with blocks
                self.blocks[name].append(int(start) + have.index(_HIDDEN))

    def is_checked(self, name: str) -> bool:
        return _CHECKED in self._starts.get(name, ())

    def note_block(self, blob: Blob, block: int) -> None:
        """Call before any reader may see it."""
        start = block - block % _STRETCH
        have = blob.have[start : start + _STRETCH]
        have[block - start] = 1 if blob.missing > 1 else _HIDDEN
        self._put(blob, start, bytes(have))

    def note_checked(self, blob: Blob) -> None:
        self._put(blob, _CHECKED, b"")

    def forget(self, name: str) -> None:
        for start in self._starts.pop(name, ()):
            self._notes.drop(f"{name} {start}")

    def _put(self, blob: Blob, start: int, have: bytes) -> None:
        name = os.path.basename(blob.path)
        self._starts[name].add(start)
        self._notes.put(f"{name} {start}", have)
