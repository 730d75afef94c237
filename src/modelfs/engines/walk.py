"""Walks a tree that a builder made, or is still changing: any depth, any modes, no link taken."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CHANGED = FileNotFoundError, NotADirectoryError, PermissionError


class Found(NamedTuple):
    """Valid until the walk goes on."""

    folder: int  # a descriptor of the folder that it is in
    above: list[str]  # that folder's names, from the top
    name: str
    status: os.stat_result


class _Cursor:
    """One open folder, whatever the depth."""

    def __init__(self, top: Path, access: int) -> None:
        self._top, self._access = top, access
        self.folder = os.open("/", os.O_PATH)

    def enter(self, name: str, expected: os.stat_result | None = None) -> os.stat_result:
        found = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.folder)
        try:
            status = os.fstat(found)
            if expected and not os.path.samestat(status, expected):
                raise FileNotFoundError(name)
            if os.geteuid() and ~status.st_mode & self._access:
                os.chmod(f"/proc/self/fd/{found}", status.st_mode | self._access)
            self.folder, found = found, self.folder
        finally:
            os.close(found)
        return status

    def names(self) -> list[str]:
        with suppress(*_CHANGED):
            return os.listdir(f"/proc/self/fd/{self.folder}")
        return []

    def go_back(self, above: list[str], expected: os.stat_result) -> None:
        try:
            self.enter("..", expected)
        except _CHANGED:  # the folder was moved, or closed again
            for name in (str(self._top), *above):
                self.enter(name)


def walk(top: Path, access: int = stat.S_IRUSR | stat.S_IXUSR) -> Iterator[Found]:
    """All that is under `top`, a folder after its content. What vanishes meanwhile is left out.

    A folder whose owner lacks `access` is given it.
    """
    cursor = _Cursor(top.absolute(), access)
    above: list[str] = []
    levels: list[tuple[os.stat_result, list[str]]] = []
    try:
        with suppress(*_CHANGED):
            levels.append((cursor.enter(str(top.absolute())), cursor.names()))
        while levels and (above or levels[0][1]):
            if names := levels[-1][1]:
                name = names.pop()
                try:
                    status = os.lstat(name, dir_fd=cursor.folder)
                except _CHANGED:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    with suppress(*_CHANGED):
                        levels.append((cursor.enter(name), cursor.names()))
                        above.append(name)
                        continue
            else:
                (status, _), name = levels.pop(), above.pop()
                try:
                    cursor.go_back(above, levels[-1][0])
                except _CHANGED:
                    levels[-1][1].clear()
                    continue
            yield Found(cursor.folder, above, name, status)
    finally:
        os.close(cursor.folder)
