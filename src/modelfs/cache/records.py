"""The second home of what cannot be had again: a plain file for each such revision or engine.

A record is written before the index commits the same change, so where the two differ, the record
is right. Its name holds its checksum, so a start reads only the records that do differ.
"""

import json
import os
import re
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from modelfs.cache import folder, schema
from modelfs.cache.blob import disk_cost
from modelfs.listing import Listing

_NAME = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{16}\.[0-9a-f]{16}")  # of its key, its turn, its content
_DRAFT = "draft"

# With nothing that mere use changes, such as the time of the last one.
_REVISIONS = """
SELECT key, restricted, modified, size, imported, listing, coalesce(pinned, 0), seconds,
    (SELECT json_group_array(json_array(name, rev)) FROM refs WHERE revision = key)
FROM revisions LEFT JOIN entries USING (key)
WHERE (restricted OR imported != '' OR pinned OR seconds NOT NULL)"""
_ENGINES = "SELECT hash, spec, state FROM engines WHERE 1"
_CONFIG_PINS = """
SELECT * FROM (SELECT target, json_group_array(pinned) FROM config_pins GROUP BY target) WHERE 1"""
_QUERIES = {"key": _REVISIONS, "hash": _ENGINES, "target": _CONFIG_PINS}  # by their key's column
_WITHOUT_FILES = """
SELECT key FROM entries WHERE (pinned OR seconds NOT NULL)
    AND NOT EXISTS (SELECT 1 FROM uses WHERE entry = key)
UNION SELECT key FROM revisions AS r WHERE imported != ''
    AND NOT EXISTS (SELECT 1 FROM entries JOIN uses ON entry = key WHERE key = r.key)"""
_KEYS = {
    "revisions": "key",
    "refs": "revision",
    "entries": "key",
    "engines": "hash",
    "config_pins": "target",
}


class Records:
    def __init__(self, cache: Path, database: sqlite3.Connection, lock: threading.Lock) -> None:
        """`lock` guards the database."""
        self.size = 0
        self._folder = cache / "records"
        self._database = database
        self._lock = lock
        self._saved: dict[str, tuple[str, int]] = {}  # name and cost, by the hash of the key
        self._changed: set[str] = set()  # keys
        self._outdated: list[str] = []
        self._turn = 0

    def restore(self, *, every: bool) -> int:
        """Put into the database what it lacks or has wrong, or else every record. Says how many."""
        bodies, restored = self._bodies(), 0
        doubted = bodies if every else {key for (key,) in self._database.execute(_WITHOUT_FILES)}
        sums = {_hash(key): _checksum(body) for key, body in bodies.items() if key not in doubted}
        newest: dict[str, str] = {}
        for name in sorted(filter(_NAME.fullmatch, folder.names(self._folder)), key=_turn):
            if older := newest.pop(name[:32], None):
                self._outdated.append(older)
            newest[name[:32]], self._turn = name, _turn(name)
        for hashed, name in list(newest.items()):
            if sums.get(hashed) == name[-16:]:
                continue
            if body := self._read(name):
                self._apply(body)
                restored += 1
            else:
                self._outdated.append(newest.pop(hashed))
        for key, body in (self._bodies() if restored else bodies).items():
            if found := newest.get(_hash(key)):
                self._note(_hash(key), found, len(body))
            if not found or found[-16:] != _checksum(body):
                self._changed.add(key)
        self._watch()
        return restored

    def save(self) -> None:
        """Make every change durable. What a full disk turns down stays for the next call."""
        if not self._changed and not self._outdated:
            return
        touched = bool(self._outdated)
        for key in list(self._changed):
            touched |= self._update(key)
            self._changed.remove(key)
        if touched:
            folder.sync(self._folder)
        if self._outdated:
            while self._outdated:
                (self._folder / self._outdated[-1]).unlink(missing_ok=True)
                self._outdated.pop()
            folder.sync(self._folder)

    def audit(self) -> int:
        """Read them all, and have the lost and the damaged written again. Gives their number."""
        bad = {hashed for hashed, (name, _) in self._saved.items() if not self._read(name)}
        for hashed in bad:
            self._drop(hashed)
        if bad:
            self._changed.update(key for key in self._bodies() if _hash(key) in bad)
        return len(bad)

    def _watch(self) -> None:
        self._database.create_function("changed", 1, self._changed.add)
        self._database.execute("PRAGMA recursive_triggers = ON")  # for rows that REPLACE deletes
        for table, key in _KEYS.items():
            for event, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")):
                self._database.execute(
                    f"CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table} "
                    f"BEGIN SELECT changed({row}.{key}); END"
                )

    def _bodies(self, key: str | None = None) -> dict[str, bytes]:
        """What the records should be: all, or that of one key if it has one."""
        rows = []
        with self._lock:
            for column, query in _QUERIES.items():
                asked = (query, ()) if key is None else (f"{query} AND {column} = ?", (key,))
                rows += self._database.execute(*asked).fetchall()
        return {row[0]: msgspec.msgpack.encode(row) for row in rows}

    def _update(self, key: str) -> bool:
        """Whether it wrote a file."""
        hashed, body = _hash(key), self._bodies(key).get(key)
        if body is None:
            self._drop(hashed)
            return False
        checksum = _checksum(body)
        if hashed in self._saved and self._saved[hashed][0].endswith(checksum):
            return False
        self._turn = max(self._turn + 1, time.time_ns())
        name = f"{hashed}.{self._turn:016x}.{checksum}"
        folder.write(self._folder / _DRAFT, body)
        os.rename(self._folder / _DRAFT, self._folder / name)
        self._drop(hashed)
        self._note(hashed, name, len(body))
        return True

    def _note(self, hashed: str, name: str, size: int) -> None:
        self._saved[hashed] = name, disk_cost(size)
        self.size += disk_cost(size)

    def _drop(self, hashed: str) -> None:
        if hashed in self._saved:
            name, cost = self._saved.pop(hashed)
            self._outdated.append(name)
            self.size -= cost

    def _read(self, name: str) -> bytes | None:
        with suppress(OSError):
            if _checksum(body := (self._folder / name).read_bytes()) == name[-16:]:
                return body
        return None

    def _apply(self, body: bytes) -> None:
        run, (key, *fields) = self._database.execute, msgspec.msgpack.decode(body)
        if len(fields) == 1:
            run("DELETE FROM config_pins WHERE target = ?", (key,))
            run("INSERT INTO config_pins SELECT ?, value FROM json_each(?)", (key, *fields))
            return
        if len(fields) == 2:
            run(
                "INSERT INTO engines VALUES (?1, ?2, ?3, x'') "
                "ON CONFLICT DO UPDATE SET spec = ?2, state = ?3",
                (key, *fields),
            )
            return
        *facts, listing, pinned, seconds, refs = fields
        row = key, *facts, schema.seal(key.encode(), listing), listing
        run("INSERT OR REPLACE INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        run("DELETE FROM refs WHERE revision = ?", (key,))
        for name, rev in json.loads(refs):
            run("INSERT OR REPLACE INTO refs VALUES (?, ?, ?, NULL, 0)", (name, rev, key))
        run(
            "INSERT INTO entries VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET pinned = ?3, seconds = ?4",
            (key, time.time(), pinned, seconds),
        )
        uses = ((key, str(file.digest)) for file in Listing.unpack(listing).files if file.digest)
        self._database.executemany("INSERT OR IGNORE INTO uses VALUES (?, ?)", uses)


def _hash(key: str) -> str:
    return xxhash.xxh3_128_hexdigest(key.encode())


def _checksum(body: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(body)


def _turn(name: str) -> int:
    return int(name[33:49], 16)
