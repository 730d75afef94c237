"""A local or NFS folder as a store. Only regular files and folders inside it are seen."""

import errno
import fcntl
import io
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from modelfs.errors import Corrupt, Denied, NotFound, Unavailable
from modelfs.origins.protocol import Changed, Source, Stream
from modelfs.origins.stores import beneath
from modelfs.origins.stores.protocol import (
    PAGE,
    Entry,
    ObjectInfo,
    Page,
    is_name,
    missing_is_changed,
    names_of,
    no_such_key,
)
from modelfs.units import MIB, format_size

_OURS = ".modelfs-"  # locks, and files that are still being written
_CHECK_FOLDER = "check the store's folder, and that it is mounted"
_MAX_BUCKETS = 100_000


class LocalStore:
    def __init__(self, root: Path, timeout: float) -> None:
        self._root = root
        self._timeout = timeout

    def buckets(self) -> list[str]:
        return [entry.name for entry in self._page([], 0, _MAX_BUCKETS).entries if not entry.info]

    def has_bucket(self, bucket: str) -> bool:
        return self.is_prefix(bucket, "")

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        with self._file(bucket, key) as found:
            return _info(os.fstat(found))

    def is_prefix(self, bucket: str, folder: str) -> bool:
        with suppress(NotFound), self._find(names_of(bucket, folder)) as found:
            return stat.S_ISDIR(os.fstat(found).st_mode)
        return False

    def page(self, bucket: str, folder: str, cursor: str | None = None, most: int = PAGE) -> Page:
        return self._page(names_of(bucket, folder), int(cursor or 0), most)

    def source(self, bucket: str, key: str, info: ObjectInfo) -> Source:
        return _Version(self, bucket, key, info)

    def open(self, bucket: str, key: str) -> io.FileIO:
        with self._file(bucket, key) as found:
            return io.FileIO(beneath.reopen(found))

    def get(self, bucket: str, key: str, most: int) -> tuple[bytes, str]:
        with self.open(bucket, key) as file, _in_our_words():
            info = _info(os.fstat(file.fileno()))
            if info.size > most:
                raise Corrupt(f"the store has a file of over {format_size(most)} there")
            return file.readall(), info.version

    def put(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        with self._parent(bucket, key) as (folder, name):
            _write(folder, name, file)

    def swap(self, bucket: str, key: str, data: bytes, version: str | None) -> str | None:
        with self._parent(bucket, key) as (folder, name), self._locked(folder):
            if self._current(bucket, key) != version:
                return None
            _write(folder, name, io.BytesIO(data))
            return self._current(bucket, key)

    def delete(self, bucket: str, key: str) -> None:
        *parents, name = names_of(bucket, key)
        with suppress(NotFound), self._find(parents) as folder:
            os.unlink(name, dir_fd=folder)

    def _current(self, bucket: str, key: str) -> str | None:
        """Opening makes NFS ask the server."""
        with suppress(NotFound), self.open(bucket, key) as file:
            return _info(os.fstat(file.fileno())).version
        return None

    def _page(self, names: list[str], position: int, most: int) -> Page:
        with self._find(names) as folder, closing(beneath.names_from(folder, position)) as rest:
            read = list(islice(rest, most))
            entries = [entry for name, _ in read if (entry := self._entry(names, folder, name))]
            return Page(entries, str(read[-1][1]) if next(rest, None) else None)

    def _entry(self, parents: list[str], folder: int, name: str) -> Entry | None:
        if not is_name(name) or name.startswith(_OURS):
            return None
        with suppress(NotFound, Denied), _in_our_words():
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if stat.S_ISLNK(status.st_mode):
                with self._find([*parents, name]) as found:
                    status = os.fstat(found)
            return Entry(name, None if stat.S_ISDIR(status.st_mode) else _info(status))
        return None

    @contextmanager
    def _find(self, names: list[str], make: bool = False) -> Iterator[int]:
        if not os.path.isdir(self._root):
            raise Unavailable(f"the store's folder {self._root} is not there", _CHECK_FOLDER)
        with _in_our_words(), beneath.find(self._root, names, make=make) as found:
            yield found

    @contextmanager
    def _file(self, bucket: str, key: str) -> Iterator[int]:
        with self._find(names_of(bucket, key)) as found:
            if not key or not stat.S_ISREG(os.fstat(found).st_mode):
                raise no_such_key()
            yield found

    @contextmanager
    def _parent(self, bucket: str, key: str) -> Iterator[tuple[int, str]]:
        *parents, name = names_of(bucket, key)
        if not key or not self.has_bucket(bucket):
            raise no_such_key()
        with self._find(parents, make=True) as folder:
            yield folder, name

    @contextmanager
    def _locked(self, folder: int) -> Iterator[None]:
        deadline = time.monotonic() + self._timeout
        with _create(folder, f"{_OURS}lock", os.O_NOFOLLOW | os.O_NONBLOCK) as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise Unavailable("another host keeps the store's folder locked")
                time.sleep(0.01)
            yield


class _Version:
    seekable = True

    def __init__(self, store: LocalStore, bucket: str, key: str, info: ObjectInfo) -> None:
        self._store = store
        self._place = bucket, key
        self._info = info

    def locate(self, *, afresh: bool = False) -> None:
        self.release(self.open(0, 0, True), healthy=True)

    def open(self, start: int, end: int, seek: bool) -> Stream:
        with missing_is_changed():
            reading = _Reading(self._store.open(*self._place), self._info, start)
        try:
            reading.check()
        except BaseException:
            reading.file.close()
            raise
        return reading

    def release(self, stream: Stream, healthy: bool) -> None:
        assert isinstance(stream, _Reading)
        stream.file.close()

    def close(self) -> None:
        pass


class _Reading:
    def __init__(self, file: io.FileIO, info: ObjectInfo, position: int) -> None:
        self.file = file
        self.position = position
        self._info = info

    def readinto(self, buffer: memoryview) -> int:
        with missing_is_changed(), _in_our_words():
            size = os.preadv(self.file.fileno(), [buffer], self.position)
        self.check()  # after the read, since a write sets the time before it changes a byte
        if not size:
            raise Changed
        self.position += size
        return size

    def check(self) -> None:
        with missing_is_changed(), _in_our_words():
            if _info(os.fstat(self.file.fileno())).version != self._info.version:
                raise Changed

    def abort(self) -> None:
        """Nothing can cut a read from a disk."""


@contextmanager
def _in_our_words() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError, NotADirectoryError:
        raise no_such_key() from None
    except OSError as error:
        cause = f"cannot use the store's folder: {error.strerror}"
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise Denied(cause, "give the daemon's user access to it") from None
        raise Unavailable(cause, _CHECK_FOLDER) from None


def _info(status: os.stat_result) -> ObjectInfo:
    if not stat.S_ISREG(status.st_mode):
        raise no_such_key()
    marks = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ObjectInfo(status.st_size, "-".join(f"{mark:x}" for mark in marks), status.st_mtime)


def _create(folder: int, name: str, flags: int) -> BinaryIO:
    """As open to others as its folder is."""
    file = open(os.open(name, os.O_RDWR | os.O_CREAT | flags, 0o600, dir_fd=folder), "wb")  # noqa: SIM115
    with suppress(PermissionError):  # another user's lock
        os.fchmod(file.fileno(), os.fstat(folder).st_mode & 0o666)
    return file


def _write(folder: int, name: str, content: BinaryIO) -> None:
    draft = f"{_OURS}{secrets.token_hex(8)}"
    try:
        with _create(folder, draft, os.O_EXCL) as file:
            shutil.copyfileobj(content, file, MIB)
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise
