"""The index's tables, and what a sound row of each is."""

import sqlite3
import zlib

from modelfs.cache.folder import FORMAT

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
CREATE TABLE revisions (
    key TEXT PRIMARY KEY, restricted INTEGER NOT NULL, modified REAL NOT NULL,
    size INTEGER NOT NULL, imported TEXT NOT NULL, seal INTEGER NOT NULL, listing BLOB NOT NULL);
CREATE TABLE refs (
    name TEXT, rev TEXT, revision TEXT NOT NULL, newer TEXT, checked REAL NOT NULL,
    PRIMARY KEY (name, rev)) WITHOUT ROWID;
CREATE INDEX refs_by_revision ON refs (revision);
CREATE TABLE entries (
    key TEXT PRIMARY KEY, last_used REAL NOT NULL, pinned INTEGER NOT NULL, seconds REAL
) WITHOUT ROWID;
CREATE TABLE uses (entry TEXT, digest TEXT, PRIMARY KEY (entry, digest)) WITHOUT ROWID;
CREATE TABLE partials (name TEXT PRIMARY KEY, blocks BLOB NOT NULL);
CREATE TABLE engines (
    hash TEXT PRIMARY KEY, spec TEXT NOT NULL, state TEXT NOT NULL, log BLOB NOT NULL);
CREATE TABLE config_pins (target TEXT, pinned TEXT, PRIMARY KEY (target, pinned)) WITHOUT ROWID;
CREATE TABLE store_folders (path TEXT PRIMARY KEY, content BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
"""

# In an order in which a row goes before those that refer to it.
_SOUND = {
    "revisions": """typeof(key) = 'text' AND typeof(listing) = 'blob' AND restricted IN (0, 1)
        AND modified BETWEEN -9e9 AND 9e9 AND typeof(size) = 'integer'
        AND imported IN ('', 'snapshot', 'folder')
        AND seal = seal(CAST(key AS BLOB), CAST(listing AS BLOB))""",
    "refs": """typeof(name) = 'text' AND typeof(rev) = 'text' AND typeof(newer) IN ('text', 'null')
        AND typeof(checked) = 'real' AND revision IN (SELECT key FROM revisions)""",
    "entries": """typeof(key) = 'text' AND typeof(last_used) = 'real' AND pinned IN (0, 1)
        AND typeof(seconds) IN ('real', 'null')""",
    "partials": "typeof(name) = 'text' AND typeof(blocks) = 'blob'",
    "engines": """typeof(hash) = 'text' AND typeof(spec) = 'text' AND typeof(state) = 'text'
        AND typeof(log) = 'blob'""",
    "config_pins": "typeof(target) = 'text' AND typeof(pinned) = 'text'",
    "store_folders": "typeof(path) = 'text' AND typeof(content) = 'blob'",
}


def seal(key: bytes, listing: bytes) -> int:
    """Shows at start that a listing is whole, at a fraction of the cost of unpacking it."""
    return zlib.crc32(listing, zlib.crc32(key))


def connect(uri: str = ":memory:") -> sqlite3.Connection:
    database = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    database.text_factory = lambda raw: raw.decode("utf-8", "replace")
    return database


def blank() -> sqlite3.Connection:
    database = connect()
    database.executescript(_SCHEMA)
    return database


def layout(database: sqlite3.Connection) -> set[tuple[object, ...]]:
    return {
        *database.execute("SELECT sql FROM sqlite_master"),
        *database.execute("PRAGMA user_version"),
    }


def drop_bad_rows(database: sqlite3.Connection) -> int:
    """Gives their number. A bad row of `uses` names no file or no entry, and so does no harm."""
    database.create_function("seal", 2, lambda key, listing: seal(key or b"", listing or b""))
    return sum(
        database.execute(f"DELETE FROM {table} WHERE ({sound}) IS NOT TRUE").rowcount
        for table, sound in _SOUND.items()
    )
