"""The index: a SQLite database in memory, and the thread that keeps the disk in step with it.

Nobody waits for the disk but those who flush. When the file is lost or damaged, or the disk
takes no writes, nothing piles up: the file is written anew from memory as soon as it can be.
"""

import logging
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from modelfs.cache import folder, salvage
from modelfs.cache.records import Records
from modelfs.errors import ModelfsError

log = logging.getLogger(__name__)


_RETRY = 5  # seconds between tries at a disk that takes no writes
# Together these keep the write-ahead log within the slack that the budget leaves for it.
_BATCH = 48
_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 48;
PRAGMA journal_size_limit = 262144;
"""

_Write = tuple[str, tuple[object, ...]]


class Index:
    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._path = cache / "index.db"
        self._draft = cache / "index.new"
        self._queue: queue.SimpleQueue[_Write | Callable[[], None] | None] = queue.SimpleQueue()
        self._batch: list[_Write] = []
        self._lock = threading.Lock()  # of the database in memory; never held for the disk
        self._memory, faithful, damage = salvage.load(self._path)
        self._records = Records(cache, self._memory, self._lock)
        restored = self._records.restore(every=damage is not None)
        if damage or (restored and not faithful):
            log.warning(
                "rebuilding the index (%s) with the help of %d records",
                damage or "it is missing",
                restored,
            )
        self._behind = bool(restored) or not faithful  # the file must be written anew
        self._file: sqlite3.Connection | None = None
        self._inodes = self._identify()
        self._failure: ModelfsError | None = None
        self._retry_at = 0.0
        self._thread = threading.Thread(target=self._work, name="index", daemon=True)
        self._thread.start()

    def read(self, sql: str, *values: object) -> list[Any]:
        """Rows from memory. Writes that are still queued do not show."""
        with self._lock:
            return self._memory.execute(sql, values).fetchall()

    def write(self, sql: str, *values: object) -> None:
        self._queue.put((sql, values))

    async def flush(self) -> None:
        """Return once every earlier write is durable."""
        if failure := await self._ask(self._commit):
            raise failure.with_traceback(None)

    async def audit(self) -> int:
        """Read the file and the records back, and mend them. Gives the number that needed it."""
        return await self._ask(self._audit)

    def size(self) -> int:
        """With room for a second copy while one has to be written."""
        total = 0
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                total += os.stat(f"{self._path}{suffix}").st_size
        return total * (2 if self._behind else 1) + self._records.size

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self._close_file()
        self._memory.close()

    async def _ask[T](self, work: Callable[[], T]) -> T:
        done: Future[T] = Future()

        def job() -> None:
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        self._queue.put(job)
        return await trio.to_thread.run_sync(done.result, abandon_on_cancel=True)

    def _work(self) -> None:
        with suppress(OSError):
            self._draft.unlink()
        self._commit()
        while True:
            with suppress(queue.Empty):
                job = self._queue.get(timeout=_RETRY if self._failure else None)
                if job is None:
                    break
                self._apply(*job) if isinstance(job, tuple) else job()
            if self._failure:
                due = time.monotonic() >= self._retry_at
            else:
                due = len(self._batch) >= _BATCH or (bool(self._batch) and self._queue.empty())
            if due:
                self._commit()
        self._commit()

    def _apply(self, sql: str, values: tuple[object, ...]) -> None:
        try:
            with self._lock:
                self._memory.execute(sql, values)
        except Exception:
            return log.exception("internal error")
        if not self._failure:
            self._batch.append((sql, values))

    def _commit(self) -> ModelfsError | None:
        batch, self._batch = self._batch, []
        try:
            if not self._behind:
                try:
                    self._append(batch)
                except Exception as cause:
                    log.warning("writing the index anew: %s", _words(cause))
                    self._behind = True
            if self._behind:
                self._rewrite()
        except Exception as cause:
            self._retry_at = time.monotonic() + _RETRY
            logged, self._failure = (
                self._failure,
                ModelfsError(
                    f"cannot write the index: {_words(cause)}",
                    "check the cache's disk; cached models stay readable",
                ),
            )
            if not logged:
                log.warning("%s", self._failure)
            return self._failure
        if self._failure:
            log.info("the index is saved again")
        self._failure = None
        return None

    def _append(self, batch: list[_Write]) -> None:
        if self._identify() != self._inodes:
            raise sqlite3.DatabaseError("somebody removed or replaced its files")
        self._records.save()
        if not batch:
            return
        if not self._file:
            self._file = sqlite3.connect(self._path, check_same_thread=False)
            self._file.executescript(_PRAGMAS)
        with self._file:
            for sql, values in batch:
                self._file.execute(sql, values)
        self._inodes = self._identify()

    def _rewrite(self) -> None:
        folder.furnish(self._cache)
        if not self._failure:
            self._records.audit()
        self._records.save()
        with self._lock:
            image = self._memory.serialize()
        folder.write(self._draft, image)
        self._close_file()
        for suffix in ("-wal", "-shm"):  # the old file's log must never meet the new file
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        folder.sync(self._cache)
        self._draft.rename(self._path)
        folder.sync(self._cache)
        self._inodes, self._behind = self._identify(), False

    def _audit(self) -> int:
        if self._commit():
            return 0
        self._close_file()
        self._inodes = self._identify()
        on_disk = salvage.load(self._path)
        on_disk.database.close()
        self._behind = not on_disk.faithful
        damaged = self._behind + self._records.audit()
        self._commit()
        return damaged

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _identify(self) -> list[int]:
        """Writes to a file that has lost its name would succeed, and be lost."""
        inodes = []
        for path in (self._cache / "records", self._path, f"{self._path}-wal"):
            try:
                inodes.append(os.stat(path).st_ino)
            except OSError:
                inodes.append(0)
        return inodes


def _words(cause: Exception) -> str:
    return getattr(cause, "strerror", None) or str(cause)
