"""The SQLite index. Writes queue up for one thread, so a busy disk never stalls a reader."""

import logging
import os
import queue
import sqlite3
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import trio

from modelfs.cache.folder import FORMAT
from modelfs.errors import ModelfsError

log = logging.getLogger(__name__)

_SCHEMA = f"""
BEGIN;
CREATE TABLE revisions (
    key TEXT PRIMARY KEY, restricted INTEGER NOT NULL, modified REAL NOT NULL,
    size INTEGER NOT NULL, listing BLOB NOT NULL);
CREATE TABLE refs (
    name TEXT, rev TEXT, revision TEXT NOT NULL, newer TEXT, checked REAL NOT NULL,
    PRIMARY KEY (name, rev)) WITHOUT ROWID;
CREATE TABLE entries (
    key TEXT PRIMARY KEY, last_used REAL NOT NULL, pinned INTEGER NOT NULL, seconds REAL
) WITHOUT ROWID;
CREATE TABLE uses (entry TEXT, digest TEXT, PRIMARY KEY (entry, digest)) WITHOUT ROWID;
CREATE TABLE partials (name TEXT PRIMARY KEY, blocks BLOB NOT NULL);
CREATE TABLE engines (
    hash TEXT PRIMARY KEY, spec TEXT NOT NULL, state TEXT NOT NULL, log BLOB NOT NULL);
CREATE TABLE anchors (id INTEGER PRIMARY KEY, path TEXT NOT NULL, version TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Together these keep the write-ahead log within the slack that the budget leaves for it.
_BATCH = 48
_PRAGMAS = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 48;
PRAGMA journal_size_limit = 262144;
"""

_Write = tuple[str, tuple[object, ...]]


class Index:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "index.db"
        self._queue: queue.SimpleQueue[_Write | Future[None] | None] = queue.SimpleQueue()
        self._unwritten: list[_Write] = []
        try:
            self._writer = sqlite3.connect(self._path, check_same_thread=False)
            self._writer.executescript(_PRAGMAS)
            if self._writer.execute("PRAGMA user_version").fetchone()[0] == 0:
                self._writer.executescript(_SCHEMA)
            self._reader = sqlite3.connect(self._path, check_same_thread=False)
        except sqlite3.Error as error:
            raise ModelfsError(
                f"cannot open the index {self._path}: {error}",
                "if damaged, move index.db* away: cached files stay, pins and engine specs go",
            ) from None
        self._thread = threading.Thread(target=self._work, name="index", daemon=True)
        self._thread.start()

    def read(self, sql: str, *values: object) -> sqlite3.Cursor:
        """Rows as of the last commit: queued writes do not show."""
        return self._reader.execute(sql, values)

    def write(self, sql: str, *values: object) -> None:
        self._queue.put((sql, values))

    async def flush(self) -> None:
        """Return once every earlier write is durable."""
        done: Future[None] = Future()
        self._queue.put(done)
        await trio.to_thread.run_sync(done.result, abandon_on_cancel=True)

    def size(self) -> int:
        total = 0
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                total += os.stat(f"{self._path}{suffix}").st_size
        return total

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self._reader.close()
        self._writer.close()

    def _work(self) -> None:
        while True:
            job = self._queue.get()
            if isinstance(job, tuple):
                self._unwritten.append(job)
                if len(self._unwritten) % _BATCH and not self._queue.empty():
                    continue
            error = self._commit()
            if job is None:
                return
            if isinstance(job, Future):
                job.set_exception(error) if error else job.set_result(None)

    def _commit(self) -> ModelfsError | None:
        """Writes that a full disk turns down stay queued, in order, for the next commit."""
        try:
            with self._writer:
                for sql, values in self._unwritten:
                    self._writer.execute(sql, values)
        except sqlite3.Error as cause:
            error = ModelfsError(f"cannot write the index: {cause}", "check the cache's disk")
            log.warning("%s", error)
            return error
        self._unwritten.clear()
        return None
