"""Takes a folder as this daemon's cache, or says why it cannot be one."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from modelfs.errors import BadInput, Busy

FORMAT = 2

_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# A modelfs cache; backups may skip it.\n"
_MARKER = b"modelfs cache %d\n" % FORMAT
_BEFORE_FIRST_USE = {"lost+found", "modelfs.lock", "FORMAT.new"}
_UNWRITABLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)

_furnishing = threading.Lock()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """A cache that exists is also taken on a disk that is full or read-only."""
    with ExitStack() as locks:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _check(folder)
            # The folder itself can be locked on any disk. The release of format 1 locks the file.
            locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                lock = filelock.FileLock(folder / "modelfs.lock", timeout=0, mode=0o600)
                locks.enter_context(lock)
                folder.chmod(0o700)
                furnish(folder)
            except OSError as error:
                if error.errno not in _UNWRITABLE or not (folder / "FORMAT").exists():
                    raise
        except filelock.Timeout, BlockingIOError:
            raise Busy(
                f"another modelfs daemon uses the cache {folder}", "stop it, or pass --cache-dir"
            ) from None
        except OSError as error:
            raise BadInput(f"cannot use {folder} as the cache: {error.strerror}") from None
        yield


def furnish(folder: Path) -> None:
    """Make what is missing. The marker goes first: no older release opens what is half migrated."""
    folder.mkdir(mode=0o700, exist_ok=True)
    marker = folder / "FORMAT"
    with _furnishing:
        if not marker.exists() or marker.read_bytes() != _MARKER:
            write(draft := folder / "FORMAT.new", _MARKER)
            draft.rename(marker)
            sync(folder)
            write(folder / "CACHEDIR.TAG", _TAG)
    for name in ("blobs", "partial", "records", "staging"):
        if not (folder / name).is_dir():
            (folder / name).mkdir(exist_ok=True)
            sync(folder)


def names(folder: Path | str) -> list[str]:
    """None, where somebody has removed the folder."""
    with suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def write(path: Path, data: bytes) -> None:
    """Durably, and leaving nothing behind on a full disk."""
    try:
        path.write_bytes(data)
        sync(path)
    except OSError:
        with suppress(OSError):
            path.unlink()
        raise


def sync(path: Path | str) -> None:
    """Make a file's data, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check(folder: Path) -> None:
    found = set(os.listdir(folder))
    marker = (folder / "FORMAT").read_bytes().split() if "FORMAT" in found else []
    if marker[:2] != [b"modelfs", b"cache"]:
        if foreign := sorted(found - _BEFORE_FIRST_USE):
            raise BadInput(
                f"{folder} holds files that are not modelfs's, such as {foreign[0]!r}",
                "choose an empty or new folder for the cache",
            )
    elif marker[2:] not in ([b"%d" % known] for known in range(1, FORMAT + 1)):
        raise BadInput(
            f"{folder} is a cache of a newer format than {FORMAT}, the latest known here",
            "upgrade modelfs, or choose another folder",
        )
    if folder.stat().st_uid != os.geteuid():
        raise BadInput(
            f"the cache folder {folder} belongs to another user",
            "run as that user, or choose another folder",
        )
