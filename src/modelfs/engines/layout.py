"""Plans the files that a builder sees, as steps for the launcher.

The builder starts from the host's files, read-only. An `empty` step covers a path, and `folder`,
`file` and `link` steps put back what is needed under a cover. Planning never touches a modelfs
mount: the daemon would be waiting for itself.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from modelfs import mounts
from modelfs.links import follow

_MOST_NEIGHBOURS = 500


class Step(NamedTuple):
    kind: Literal["empty", "folder", "file", "link"]
    source: str  # tmpfs options, a path on the host, or a link's text
    writable: bool = False


_COVER = Step("empty", "mode=755")


class Layout:
    def __init__(self, mount: Path, shared_user: bool) -> None:
        self._shared_user = shared_user
        self._table = mounts.all_mounts()
        self._served = {mount, *(m.point for m in self._table if m.fs_type == mounts.FS_TYPE)}
        self._needed: dict[Path, Step] = {}
        self._left_out: set[Path] = set()
        self._hidden: dict[Path, Step] = {}
        self._writable: dict[Path, Step] = {}
        if shared_user:  # the mount would take the builder for the daemon's user
            tops = [p for p in self._served if self._served.isdisjoint(p.parents)]
            self._hidden |= dict.fromkeys(tops, _COVER)
        else:
            self._needed[mount] = Step("folder", str(mount))

    def real(self, path: Path) -> Path | None:
        """None for a path that leads into a modelfs mount."""
        return self._follow(path)[0]

    def show(self, path: Path, writable: bool = False) -> None:
        real, links = self._follow(path)
        self._needed |= {link: Step("link", text) for link, text in links.items()}
        if real and os.path.exists(real):
            step = Step("folder" if real.is_dir() else "file", str(real), writable)
            (self._writable if writable else self._needed)[real] = step

    def needs(self, folder: Path) -> bool:
        """Whether covering the folder would hide something that was shown."""
        return any(path.is_relative_to(folder) for path in self._needed)

    def scratch(self, path: Path, step: Step) -> None:
        if (real := self.real(path)) and real.is_dir():
            self._writable[real] = step

    def hide(self, path: Path) -> None:
        real = self.real(path)
        for alias in self._aliases(real) if real else ():
            if os.path.exists(alias):
                self._hidden[alias] = _COVER
            if self._shared_user and not os.path.isdir(alias):
                self._left_out.add(next(p for p in (alias, *alias.parents) if _has_folder(p)))

    def steps(self) -> list[tuple[str, str, str, bool]]:
        wanted = self._needed | self._neighbours() | self._hidden | self._writable
        if not self._shared_user:
            above = {folder for path in self._needed | self._writable for folder in path.parents}
            wanted |= dict.fromkeys(filter(self._is_closed, above), _COVER)
        taken: dict[Path, Step] = {}
        for path, step in sorted(wanted.items()):
            around = next((taken[folder] for folder in path.parents if folder in taken), None)
            covered = around is not None and around.kind == "empty"
            if around and around.kind == "folder" and around.writable:
                continue
            if path.name and (step.writable or covered != (step.kind == "empty")):
                taken[path] = step
        return [(s.kind, str(path), s.source, s.writable) for path, s in taken.items()]

    def _follow(self, path: Path) -> tuple[Path | None, dict[Path, str]]:
        return follow(path.absolute(), lambda step: step not in self._served)

    def _is_closed(self, folder: Path) -> bool:
        return folder not in self._served and not folder.stat().st_mode & stat.S_IXOTH

    def _aliases(self, path: Path) -> Iterator[Path]:
        """The path, and the places where bind mounts show all or part of it."""
        yield path
        if not (home := mounts.mount_holding(path)):
            return
        inner = Path(home.root, path.relative_to(home.point))
        for other in self._table:
            if other.device == home.device and other != home:
                if inner.is_relative_to(other.root):
                    alias = other.point / inner.relative_to(other.root)
                elif Path(other.root).is_relative_to(inner):
                    alias = other.point
                else:
                    continue
                if mounts.mount_holding(alias) == other:
                    yield alias

    def _neighbours(self) -> dict[Path, Step]:
        """Steps that show the folder around a hidden file without that file.

        A cover on the file itself falls off when it is replaced, as a token is on rotation.
        """
        steps: dict[Path, Step] = {}
        covers = {}
        for folder in {path.parent for path in self._left_out}:
            if folder.name and self._hidden.keys().isdisjoint([folder, *folder.parents]):
                with suppress(OSError):
                    entries = [e for e in os.scandir(folder) if Path(e) not in self._left_out]
                    if len(entries) <= _MOST_NEIGHBOURS:
                        steps |= {Path(entry): _as_it_is(entry) for entry in entries}
                        covers[folder] = _COVER
        return steps | covers


def _has_folder(path: Path) -> bool:
    return os.path.isdir(path.parent)


def _as_it_is(entry: os.DirEntry[str]) -> Step:
    if entry.is_symlink():
        return Step("link", os.readlink(entry))
    return Step("folder" if entry.is_dir() else "file", entry.path)
