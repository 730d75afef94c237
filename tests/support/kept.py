"""A look into what outlives a daemon: its journal, and the kernel's end of the connection."""

import os
from pathlib import Path

from modelfs import mounts
from modelfs.journal import Journal
from modelfs.kernel.wire import IN_HEADER
from tests.support.mount import Mount
from tests.support.readers import MIB, run


def journal_of(fs: Mount) -> int:
    return dict(fs.supervisor.stored)["journal"]


def notes(fs: Mount, *tables: str) -> dict[str, int]:
    """How many each table has. It reads a copy, as opening a journal writes to it."""
    source, copy = journal_of(fs), Journal().descriptor
    try:
        at = 0
        while at < os.fstat(source).st_size:
            try:
                at = os.lseek(source, at, os.SEEK_DATA)
            except OSError:
                break
            at += os.pwrite(copy, os.pread(source, MIB, at), at)
        journal = Journal(copy)
        return {name: len(journal.notes(name, object).read()) for name in tables}
    finally:
        os.close(copy)


def replay(fs: Mount, opcode: int, node: int, body: bytes) -> None:
    """Leave a request as a dead daemon does that had answered it, and not yet said so."""
    assert not fs.running()
    unique = 1 << 60
    header = IN_HEADER.pack(IN_HEADER.size + len(body), opcode, unique, node, 0, 0, os.getpid(), 0)
    Journal(journal_of(fs)).notes("requests", bytes).put(unique, header + body)


def unanswered(fs: Mount) -> int:
    """The requests that the kernel has made and had no answer to."""
    number = mounts.mount_holding(fs.path).device.partition(":")[2]
    script = 'mount -t fusectl none "$0" 2>/dev/null; cat "$0/$1/waiting"'
    folder = Path("/sys/fs/fuse/connections")
    return int(run("unshare", "--mount", "sh", "-c", script, folder, number).stdout)


def forget_names(fs: Mount) -> None:
    """Have the kernel drop the nodes that nobody uses, which a remount does."""
    assert run("mount", "--internal-only", "-o", "remount,ro", fs.path).returncode == 0
