"""Measures, takes over and removes what a builder wrote, trusting none of it."""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from modelfs.engines.walk import Found, walk
from modelfs.errors import ModelfsError, printable
from modelfs.links import follow

_LONGEST_PATH = 1024  # bytes, so that it fits in PATH_MAX below the cache and below the mount
_FILES_ONLY = "a builder may write only files, folders, and links to its own files"


def usage(work: Path) -> int:
    """Bytes allocated under `out` and `tmp`. Safe while the builder runs."""
    blocks = {
        found.status.st_ino: found.status.st_blocks
        for name in ("out", "tmp")
        for found in walk(work / name)
    }
    return 512 * sum(blocks.values())


def collect(out: Path, required: Sequence[str]) -> dict[str, Path]:
    """Each output's name, and the file that holds it. Call once the builder is dead."""
    found = {_name(each): each.status for each in walk(out, stat.S_IRWXU)}
    regular = {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}
    names_of = Counter(status.st_ino for status in regular.values())
    files = {}
    for name, status in sorted(found.items()):
        if stat.S_ISLNK(status.st_mode):
            if (target := _target(out, name)) not in regular:
                raise _refusal(name, "is a link that leads to none of its files", _FILES_ONLY)
            files[name] = out / target
        elif name in regular:
            if status.st_nlink > names_of[status.st_ino]:
                raise _refusal(name, "is a hard link to a file elsewhere", "copy that file instead")
            files[name] = out / name
        elif not stat.S_ISDIR(status.st_mode):
            raise _refusal(name, "is a special file", _FILES_ONLY)
    _check_complete(list(files), required)
    for name, status in found.items():
        if not stat.S_ISLNK(status.st_mode):
            _take_over(out, name, 0o644 if name in regular else 0o755)
    return files


def clear(work: Path) -> None:
    """Remove the folder and all in it. The inputs' other links stay exactly as they are."""
    for found in walk(work, stat.S_IRWXU):
        remove = os.rmdir if stat.S_ISDIR(found.status.st_mode) else os.unlink
        with suppress(FileNotFoundError):
            remove(found.name, dir_fd=found.folder)
    with suppress(FileNotFoundError):
        (os.rmdir if stat.S_ISDIR(work.lstat().st_mode) else os.unlink)(work)


def _name(found: Found) -> str:
    name = "/".join([*found.above, found.name])
    if len(raw := os.fsencode(name)) > _LONGEST_PATH:
        raise _refusal(f"{name[:60]}...", f"has a path of over {_LONGEST_PATH} bytes")
    try:
        raw.decode()
    except UnicodeDecodeError:
        shown = raw.decode(errors="backslashreplace")
        raise _refusal(shown, "has a name that is not UTF-8") from None
    return name


def _target(out: Path, link: str) -> str:
    """The name inside `out` to which a link leads, or "". Nothing outside is looked at."""
    top = out.resolve()
    end, _ = follow(top / link, lambda step: step.is_relative_to(top) or step in top.parents)
    return str(end.relative_to(top)) if end and end.is_relative_to(top) else ""


def _check_complete(names: list[str], required: Sequence[str]) -> None:
    remedy = "see its log, and check the recipe's command and outputs"
    if missing := [p for p in required if not any(fnmatchcase(name, p) for name in names)]:
        wrote = ", ".join(names[:5] + ["..."] * (len(names) > 5)) or "no file"
        cause = f"the builder did not write {', '.join(missing)} (it wrote {wrote})"
        raise ModelfsError(printable(cause), remedy)
    if not names:
        raise ModelfsError("the builder wrote no file", remedy)


def _take_over(out: Path, name: str, mode: int) -> None:
    try:
        os.chown(out / name, os.geteuid(), os.getegid())
        os.chmod(out / name, mode)
    except PermissionError:
        remedy = "run a container as the daemon's user"
        raise _refusal(name, "belongs to another user", remedy) from None


def _refusal(name: str, fault: str, remedy: str = "") -> ModelfsError:
    return ModelfsError(f"the builder's output {printable(name)} {fault}", remedy)
