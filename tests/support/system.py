"""Mounts and processes as the kernel sees them, with no call that a hung daemon could block."""

import ctypes
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

MNT_FORCE, MNT_DETACH = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def mount_count(path: Path) -> int:
    """How many mounts are stacked on `path`, which must hold no symbolic link."""
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return sum(
        re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), point) == os.fsencode(path)
        for point in points
    )


def force_unmount(path: Path) -> None:
    """Do `umount -f`, which fails every waiting call, then `umount -l`.

    As root this starts no process: a child would close its copies of descriptors on the mount,
    and could hang doing so.
    """
    for _ in range(mount_count(path)):
        if os.geteuid() != 0:
            subprocess.run(["fusermount3", "-uzq", path], check=False, timeout=10)
        elif _libc.umount2(os.fsencode(path), MNT_FORCE) != 0:
            _libc.umount2(os.fsencode(path), MNT_DETACH)


def peak_rss(pid: int) -> int:
    """The most bytes that a running process has had resident."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def rss(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(pid: int) -> float:
    """Of all its threads, those that have ended included."""
    clock = ctypes.c_int()
    if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def workers_of(pid: int) -> list[int]:
    """A daemon's TLS workers."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            if parent == str(pid) and b"tls_worker" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found
