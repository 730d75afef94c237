"""Power cuts: an ext4 disk that loses whatever was not synced."""

import fcntl
import os
import struct
import subprocess
from pathlib import Path

from tests.support.readers import eventually, run

_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2


def cut(disk: Path | str) -> None:
    descriptor = os.open(disk, os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, _SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
    finally:
        os.close(descriptor)


def restore(disk: Path) -> None:
    """Mount again what `disks.disk` made. Nothing may be using it."""
    subprocess.run(["umount", disk], check=True)
    # While another mount namespace has a copy of the mount, a new one would get the dead disk.
    image = disk.with_suffix(".img")
    eventually(lambda: not run("losetup", "--associated", image).stdout, 30)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
