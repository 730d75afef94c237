"""Reads an index file into memory: all of it, or what is left. The file is never changed."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from modelfs.cache import schema

_FAULTS = (sqlite3.Error, UnicodeDecodeError, MemoryError)  # damage can be quoted in a message
_BAD_ROW = (sqlite3.Error, AttributeError, TypeError, zlib.error)


class Loaded(NamedTuple):
    database: sqlite3.Connection
    faithful: bool  # the file is of this format, and holds just these rows
    damage: str | None


def load(path: Path) -> Loaded:
    if not path.exists():
        return Loaded(schema.blank(), False, None)
    database, damage = schema.connect(), None
    try:
        with closing(_open(path)) as file:
            file.backup(database)
        if database.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            damage = "it has a damaged page"
        elif schema.layout(database) == schema.layout(schema.blank()):
            bad = schema.drop_bad_rows(database)
            return Loaded(database, not bad, f"it has {bad} bad rows" if bad else None)
        elif not _is_format_1(database):
            damage = "its tables are not those of an index"
    except _FAULTS as error:
        damage = str(error)
    database = _copy_rows(path)
    if damage:  # a wrong one would turn a hole into zeros
        database.execute("DELETE FROM partials")
    schema.drop_bad_rows(database)
    return Loaded(database, False, damage)


def _open(path: Path) -> sqlite3.Connection:
    """With no locks and no shared memory, which a full or read-only disk would refuse."""
    has_log = path.with_name(f"{path.name}-wal").exists()
    how = "mode=ro&vfs=unix-none" if has_log else "immutable=1"
    file = schema.connect(f"{path.absolute().as_uri()}?{how}")
    file.execute("PRAGMA locking_mode = EXCLUSIVE")
    file.execute("PRAGMA writable_schema = ON")  # reads what there is of a file that was cut
    return file


def _is_format_1(database: sqlite3.Connection) -> bool:
    return bool(database.execute("PRAGMA user_version").fetchone()[0] == 1)


def _copy_rows(path: Path) -> sqlite3.Connection:
    """Into today's tables, so this also migrates."""
    database = schema.blank()
    tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    with suppress(*_FAULTS), closing(_open(path)) as file:
        old = _is_format_1(file)
        for (table,) in tables:
            for row in _rows(file, table):
                with suppress(*_BAD_ROW):
                    values = _from_format_1(*row) if old and table == "revisions" else row
                    marks = ", ".join("?" * len(values))
                    database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", values)
    return database


def _rows(file: sqlite3.Connection, table: str) -> Iterator[tuple[Any, ...]]:
    """A damaged page ends a scan, so the rows behind it are read from the other end."""
    for backwards in (False, True):
        with suppress(*_FAULTS):
            file.execute(f"PRAGMA reverse_unordered_selects = {backwards}")
            yield from file.execute(f"SELECT * FROM {table}")
            return


def _from_format_1(
    key: str, restricted: int, modified: float, size: int, listing: bytes
) -> tuple[object, ...]:
    zlib.decompress(listing)  # has a checksum of its own
    return key, restricted, modified, size, "", schema.seal(key.encode(), listing), listing
