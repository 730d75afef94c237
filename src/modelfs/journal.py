"""What the next daemon must know of this mount, kept in shared memory that outlives the process.

The memory holds an inbox for the kernel's latest request, and two logs of which one is in use.
A record counts once the word that marks the log's end has moved past it. That is one store, so a
kill at any instant leaves the journal whole. A log that has grown is rewritten into the other.
"""

import mmap
import os
import struct
import threading
from collections import defaultdict
from collections.abc import Hashable, KeysView
from typing import Any

import msgspec

from modelfs import libc
from modelfs.units import GIB, KIB

# Notes may gain fields that have defaults. Any other change needs a new number, and with it
# an upgrade makes a new mount.
_MAGIC = b"modelfs1"
_END = slice(8, 16)
_INBOX = slice(64 * KIB, 192 * KIB)
_LOG_SIZE = 4 * GIB  # of address space; only what is written takes memory
_LOGS = (_INBOX.stop, _INBOX.stop + _LOG_SIZE)
_SLACK = 256 * KIB

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[str, Any, msgspec.Raw]).decode
_length = struct.Struct(">I").unpack_from
_DROPPED = msgspec.Raw(_encode(None))


class Journal:
    """Any thread may write."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Continue the journal in `descriptor`, or begin one."""
        if descriptor is None:
            descriptor = libc.memfd("modelfs-journal")
            os.ftruncate(descriptor, _LOGS[1] + _LOG_SIZE)
            os.write(descriptor, _MAGIC)
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)
        self._memory.madvise(mmap.MADV_DONTDUMP)
        self.inbox = memoryview(self._memory)[_INBOX]
        # A page fault would fail the kernel's copy of a request if a kill came meanwhile.
        self.inbox[:] = bytes(self.inbox)
        self._mark = memoryview(self._memory)[_END].cast("Q")
        self._end: int = self._mark[0] or _LOGS[0]
        self._start = _LOGS[self._end >= _LOGS[1]]
        self._lock = threading.Lock()
        self._tables = defaultdict[str, dict[Any, bytes]](dict)
        self._load()

    @staticmethod
    def is_readable(descriptor: int) -> bool:
        return os.pread(descriptor, len(_MAGIC), 0) == _MAGIC

    def notes[V](self, name: str, kind: type[V]) -> Notes[Any, V]:
        with self._lock:
            return Notes(self, name, self._tables[name], kind)

    def write[K: Hashable](self, name: str, table: dict[K, bytes], key: K, value: object) -> None:
        body = _encode((name, key, value))
        record = len(body).to_bytes(4) + body
        with self._lock:
            self._memory[self._end : self._end + len(record)] = record
            self._mark[0] = self._end = self._end + len(record)
            self._live -= len(table.pop(key, b""))
            if value is not None:
                table[key] = record
                self._live += len(record)
            if self._end - self._start > 2 * self._live + _SLACK:
                self._rewrite()

    def _load(self) -> None:
        """Readers wait for this loop, which a `find` can give a million turns."""
        memory, tables, at, end = self._memory, self._tables, self._start, self._end
        while at < end:
            record = memory[at : (at := at + 4 + _length(memory, at)[0])]
            name, key, value = _decode(record[4:])
            table = tables[name]
            table.pop(key, None)
            if value != _DROPPED:
                table[key] = record
        self._live = sum(sum(map(len, table.values())) for table in tables.values())

    def _rewrite(self) -> None:
        old, new = self._start, _LOGS[self._start == _LOGS[0]]
        log = b"".join(record for table in self._tables.values() for record in table.values())
        self._memory[new : new + len(log)] = log
        self._start = new
        self._mark[0] = self._end = new + len(log)
        self._memory.madvise(mmap.MADV_REMOVE, old + 2 * _SLACK, _LOG_SIZE - 2 * _SLACK)


class Notes[K: Hashable, V]:
    """One table of the journal. Keys are numbers or text."""

    def __init__(self, journal: Journal, name: str, table: dict[K, bytes], kind: type[V]) -> None:
        self._journal = journal
        self._name = name
        self._table = table
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def read(self) -> dict[K, V]:
        """All notes, in the order of writing. For start-up, before any thread writes."""
        return {key: self.get(key) for key in self._table}

    def get(self, key: K) -> V:
        return self._decode(_decode(self._table[key][4:])[2])

    def keys(self) -> KeysView[K]:
        return self._table.keys()

    def put(self, key: K, value: V) -> None:
        self._journal.write(self._name, self._table, key, value)

    def drop(self, key: K) -> None:
        if key in self._table:
            self._journal.write(self._name, self._table, key, None)

    def __contains__(self, key: K) -> bool:
        return key in self._table
