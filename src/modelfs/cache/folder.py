"""Takes a folder as this daemon's cache, or says why it cannot be one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from modelfs.errors import BadInput, Busy

FORMAT = 1

_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A modelfs cache; backups may skip it.\n"
_BEFORE_FIRST_USE = {"lost+found", "modelfs.lock", "FORMAT.new"}


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / "modelfs.lock", mode=0o600)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check(folder)
        lock.acquire(timeout=0)
        folder.chmod(0o700)
        if not (folder / "FORMAT").exists():
            _mark(folder)
        for name in ("blobs", "partial", "staging"):
            (folder / name).mkdir(exist_ok=True)
    except filelock.Timeout:
        raise Busy(
            f"another modelfs daemon uses the cache {folder}", "stop it, or pass --cache-dir"
        ) from None
    except OSError as error:
        raise BadInput(f"cannot use {folder} as the cache: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def sync(path: Path | str) -> None:
    """Make a file's data, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check(folder: Path) -> None:
    names = set(os.listdir(folder))
    marker = (folder / "FORMAT").read_bytes().split() if "FORMAT" in names else []
    if marker[:2] != [b"modelfs", b"cache"]:
        if foreign := sorted(names - _BEFORE_FIRST_USE):
            raise BadInput(
                f"{folder} holds files that are not modelfs's, such as {foreign[0]!r}",
                "choose an empty or new folder for the cache",
            )
    elif marker[2:] != [b"%d" % FORMAT]:
        raise BadInput(
            f"{folder} is a cache of a newer format than {FORMAT}, the one this release reads",
            "upgrade modelfs, or choose another folder",
        )
    if folder.stat().st_uid != os.geteuid():
        raise BadInput(
            f"the cache folder {folder} belongs to another user",
            "run as that user, or choose another folder",
        )


def _mark(folder: Path) -> None:
    draft = folder / "FORMAT.new"
    draft.write_text(f"modelfs cache {FORMAT}\n")
    sync(draft)
    draft.rename(folder / "FORMAT")
    sync(folder)
    (folder / "CACHEDIR.TAG").write_text(_TAG)
