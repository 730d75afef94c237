"""Makes checked, synced copies of local files, in a worker thread."""

import errno
import fcntl
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from modelfs.cache.hashing import Stopped, Work
from modelfs.digest import Digest
from modelfs.errors import Corrupt
from modelfs.units import MIB

_FICLONE = 0x40049409
_WRITE_BACK_EVERY = 16 * MIB
_OF_THE_CACHE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


Outcome = Digest | Corrupt  # the latter for a fault of one file alone


class Offer(NamedTuple):
    descriptor: int
    size: int
    digests: Sequence[Digest]  # with none, any content will do


def unknown(size: int) -> Digest:
    return Digest.of("sha256", "0" * 64, size)


def identify(offer: Offer, work: Work) -> Outcome:
    return _attempt(_read, offer, work)


class Drafts:
    """A file at each of these paths, for as many offers."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._made: list[str] = []
        self._ended = False
        self._making = threading.Lock()

    def fill(self, offers: Sequence[Offer], work: Work, *, clone: bool) -> list[Outcome]:
        """The outcomes end at the first file that cannot be cloned.

        All are on their way to the disk before the first is synced. So one commit of the
        filesystem's log serves for all, and unlike `syncfs` this waits for nobody else's data.
        """
        with ExitStack() as stack:
            filled, make = [], _clone if clone else _copy
            for offer, path in zip(offers, self._paths, strict=True):
                stack.callback(os.close, draft := self._make(path))
                if not (outcome := _attempt(make, offer, draft, work)):
                    break
                filled.append((draft, outcome))
            return [_attempt(_sync, draft, outcome) for draft, outcome in filled]

    def end(self) -> list[str]:
        """The paths that were made. A thread that is still at work makes no more."""
        with self._making:
            self._ended = True
            return self._made

    def _make(self, path: str) -> int:
        with self._making:
            if self._ended:
                raise Stopped
            self._made.append(path)
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _attempt[*Arguments, T](step: Callable[[*Arguments], T], *arguments: *Arguments) -> T | Corrupt:
    try:
        return step(*arguments)
    except Corrupt as fault:
        return fault
    except OSError as error:
        if error.errno in _OF_THE_CACHE:
            raise
        return Corrupt(f"it cannot be read: {error.strerror}")


def _read(offer: Offer, work: Work) -> Digest:
    with _unchanged(offer):
        return _digest(work.chunks(offer.descriptor), offer)


def _clone(offer: Offer, draft: int, work: Work) -> Digest | None:
    """The clone is what gets hashed, since the source may change afterwards."""
    with _unchanged(offer):
        try:
            fcntl.ioctl(draft, _FICLONE, offer.descriptor)
        except OSError:
            return None
        return _digest(work.chunks(draft), offer)


def _copy(offer: Offer, draft: int, work: Work) -> Digest:
    """Each chunk of a large file is written, by a second thread, while it is hashed."""
    started = 0

    def write(chunk: memoryview) -> None:
        nonlocal started
        while chunk:
            chunk = chunk[os.write(draft, chunk) :]
        if work.done - started >= _WRITE_BACK_EVERY or work.done == offer.size:
            os.posix_fadvise(draft, started, 0, os.POSIX_FADV_DONTNEED)  # starts the write-back
            started = work.done

    def written(writer: ThreadPoolExecutor | None) -> Iterator[memoryview]:
        for chunk in work.chunks(offer.descriptor):
            finish = writer.submit(write, chunk).result if writer else partial(write, chunk)
            yield chunk
            finish()

    is_large = offer.size > _WRITE_BACK_EVERY
    with _unchanged(offer), ThreadPoolExecutor(1) if is_large else nullcontext() as writer:
        return _digest(written(writer), offer)


def _sync(draft: int, outcome: Outcome) -> Outcome:
    if not isinstance(outcome, Corrupt):
        os.fsync(draft)
    return outcome


def _digest(chunks: Iterator[memoryview], offer: Offer) -> Digest:
    hashers, left = {d: d.hasher() for d in offer.digests or [unknown(offer.size)]}, offer.size
    for chunk in chunks:
        if (left := left - len(chunk)) < 0:
            break
        for hasher in hashers.values():
            hasher.update(chunk)
    if left:
        raise _changed()
    for digest, hasher in hashers.items():
        if not offer.digests:
            return Digest.of("sha256", hasher.hexdigest(), offer.size)
        if digest.matches(hasher):
            return digest
    raise Corrupt("its content does not match its hash")


@contextmanager
def _unchanged(offer: Offer) -> Iterator[None]:
    before = os.fstat(offer.descriptor)
    if not stat.S_ISREG(before.st_mode) or before.st_size != offer.size:
        raise _changed()
    yield
    if os.fstat(offer.descriptor).st_mtime_ns != before.st_mtime_ns:
        raise _changed()


def _changed() -> Corrupt:
    return Corrupt("it changed during the import")
