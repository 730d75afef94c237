"""What a mount takes of the disk while it is read, and of everything once it is at rest."""

import os
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelfs import processes
from tests.support.kept import journal_of, notes, unanswered
from tests.support.mount import Mount


class Space(threading.Thread):
    """The cache has a disk of its own, so a deleted file that something keeps shows there."""

    def __init__(self, fs: Mount):
        super().__init__(daemon=True)
        self.folder = self.disk = 0  # the most that each held
        self.longest_over = 0.0  # seconds for which the disk held more than the limit
        self._fs = fs
        self._over = threading.Event()

    def run(self) -> None:
        under = time.monotonic()
        while not self._over.wait(0.02):
            # A walk takes time, and may add a file that went to one that came. The disk tells.
            folder, disk = self._fs.disk_usage(), shutil.disk_usage(self._fs.cache).used
            self.folder, self.disk = max(self.folder, min(folder, disk)), max(self.disk, disk)
            under = time.monotonic() if disk <= self._fs.limit else under
            self.longest_over = max(self.longest_over, time.monotonic() - under)

    def finish(self) -> None:
        self._over.set()
        self.join()


@dataclass(frozen=True)
class Rest:
    memory: int
    descriptors: int
    journal: int  # bytes of memory
    notes: dict[str, int]  # in the journal, of what is open, asked or being fetched
    held: dict[str, int]
    deleted: int  # bytes of the disk that are in no file of the folder

    @classmethod
    def of(cls, fs: Mount) -> Rest:
        status = fs.json("status")
        held = {name: status[name] for name in ("reserved", "open_files")}
        held |= {"transfers": len(status["transfers"]), "unanswered": unanswered(fs)}
        counts = notes(fs, "requests", "handles", "mapped", "fills")
        return cls(
            memory=int(processes.status(fs.pid)["RssAnon"].split()[0]) * 1024,
            descriptors=_descriptors(fs.pid),
            journal=os.fstat(journal_of(fs)).st_blocks * 512,
            notes={name: count for name, count in counts.items() if count},
            held={name: count for name, count in held.items() if count},
            deleted=shutil.disk_usage(fs.cache).used - fs.disk_usage(),
        )


def _descriptors(pid: int) -> int:
    """Bar connections to the origin, which stay in their pool."""
    lines = Path("/proc/net/unix").read_bytes().splitlines()
    local, count = {b"socket:[%s]" % line.split()[6] for line in lines[1:]}, 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            target = os.readlink(bytes(link))
            count += target in local or not target.startswith(b"socket:")
    return count
