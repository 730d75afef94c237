"""Small real filesystems, to fill up, to make read-only and to reflink on."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.readers import MIB, run


@contextmanager
def disk(point: Path, kind: str, mib: int) -> Iterator[Path]:
    """`kind` is tmpfs, or a filesystem to make in a file beside the mount point."""
    point.mkdir(parents=True, exist_ok=True)
    if kind == "tmpfs":
        subprocess.run(["mount", "-t", kind, "-o", f"size={mib}M", kind, point], check=True)
    else:
        (image := point.with_suffix(".img")).touch()
        os.truncate(image, mib * MIB)
        subprocess.run([f"mkfs.{kind}", "-q", image], check=True)
        options = "loop,errors=remount-ro" if kind == "ext4" else "loop"
        subprocess.run(["mount", "-o", options, image, point], check=True)
    try:
        yield point
    finally:
        run("umount", "-l", point)


def free(path: Path) -> int:
    found = os.statvfs(path)
    return found.f_bavail * found.f_frsize


def fill(path: Path) -> None:
    """Write this file until the disk has no block left."""
    with path.open("ab", buffering=0) as file:
        for size in (MIB, 1024):
            with suppress(OSError):
                while True:
                    file.write(bytes(size))


def remount(point: Path, how: str) -> None:
    subprocess.run(["mount", "-o", f"remount,{how}", point], check=True)


def fail(point: Path) -> None:
    """Have an ext4 disk meet an error, which turns it read-only under its open files."""
    device = Path(run("findmnt", "-no", "SOURCE", point).stdout.decode().strip())
    assert device.name.startswith("loop")
    Path("/sys/fs/ext4", device.name, "trigger_fs_error").write_text("a test")
