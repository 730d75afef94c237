"""Finds paths in a folder without ever leaving it, whatever is renamed meanwhile."""

import ctypes
import os
import stat
import struct
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

from modelfs import libc

_MAX_LINKS = 40
_DIRENT = struct.Struct("=QqHB")


@contextmanager
def find(root: Path, names: list[str], *, make: bool = False) -> Iterator[int]:
    """An O_PATH descriptor, which opens no device or FIFO. `make` creates missing folders.

    A link is followed if it stays in the root, and leads to no folder that the path has passed.
    """
    with ExitStack() as closing:
        top = os.open(root, os.O_PATH | os.O_DIRECTORY)
        closing.callback(os.close, top)
        trail, links = [top], 0
        passed = {_identity(top)}
        for name in names:
            ahead = [name]
            while ahead:
                if (step := ahead.pop()) == "..":
                    trail.pop()
                    if not trail:
                        raise FileNotFoundError
                    continue
                if make:
                    _make_folder(trail[-1], step)
                found = os.open(step, os.O_PATH | os.O_NOFOLLOW, dir_fd=trail[-1])
                closing.callback(os.close, found)
                if not stat.S_ISLNK(os.fstat(found).st_mode):
                    trail.append(found)
                    continue
                target, links = PurePath(os.readlink("", dir_fd=found)), links + 1
                if links > _MAX_LINKS:
                    raise FileNotFoundError
                if target.is_absolute():
                    target, trail = _inside(root, target), [top]
                ahead += reversed(target.parts)
            if _identity(trail[-1]) in passed:
                raise FileNotFoundError
            passed.add(_identity(trail[-1]))
        yield trail[-1]


def reopen(found: int, flags: int = os.O_RDONLY) -> int:
    return os.open(f"/proc/self/fd/{found}", flags)


def names_from(folder: int, position: int) -> Generator[tuple[str, int]]:
    """Each name in a folder from a position on, and the position after it.

    `os.scandir` cannot resume, so each page of a huge folder would read all before it.
    """
    opened, buffer = reopen(folder, os.O_DIRECTORY), ctypes.create_string_buffer(1 << 15)
    try:
        os.lseek(opened, position, os.SEEK_SET)
        while size := libc.call("getdents64", opened, buffer, len(buffer)):
            records, at = buffer.raw, 0
            while at < size:
                _, after, length, _ = _DIRENT.unpack_from(records, at)
                name = records[at + _DIRENT.size : at + length].partition(b"\0")[0]
                yield os.fsdecode(name), after
                at += length
    finally:
        os.close(opened)


def _identity(found: int) -> tuple[int, int]:
    status = os.fstat(found)
    return status.st_dev, status.st_ino


def _inside(root: Path, target: PurePath) -> PurePath:
    for spelling in (root, os.path.realpath(root)):
        if target.is_relative_to(spelling):
            return target.relative_to(spelling)
    raise FileNotFoundError


def _make_folder(parent: int, name: str) -> None:
    """With its parent's mode, whatever the umask: other hosts may write as other users."""
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
        made = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            os.fchmod(made, stat.S_IMODE(os.fstat(parent).st_mode))
        finally:
            os.close(made)
