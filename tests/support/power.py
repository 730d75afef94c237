"""Power cuts: an ext4 disk that loses whatever was not synced."""

import fcntl
import os
import struct
import subprocess
from pathlib import Path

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
    subprocess.run(["mount", "-o", "loop", disk.with_suffix(".img"), disk], check=True)
