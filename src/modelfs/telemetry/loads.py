"""Groups opens into loads, so that ranks and reopened files count once.

A load begins with an open. It ends a minute after its last new file or block, or when a file is
opened again after the process that began the load has gone.
"""

import os
import time
from dataclasses import dataclass, field

from modelfs.telemetry import facts

_LASTS = 60  # seconds


@dataclass(slots=True)
class _Load:
    pid: int
    until: float = 0
    files: set[str] = field(default_factory=set)


_by_entry: dict[str, _Load] = {}


def note_open(entry: str, digest: str, pid: int, cached: int) -> None:
    load, now = _by_entry.get(entry), time.monotonic()
    if not load or now > load.until:
        load = _by_entry[entry] = _Load(pid)
    elif digest in load.files:
        if pid == load.pid or not _is_gone(load.pid):
            return
        load = _by_entry[entry] = _Load(pid)
    facts.add(facts.Used(entry, cached, first=not load.files))
    load.files.add(digest)
    load.until = now + _LASTS


def note_block(entry: str, digest: str) -> bool:
    """Whether a load has opened the file that this block is of."""
    if (load := _by_entry.get(entry)) and digest in load.files:
        load.until = time.monotonic() + _LASTS
        return True
    return False


def end(entry: str) -> None:
    _by_entry.pop(entry, None)


def forget_old() -> None:
    now = time.monotonic()
    for entry, load in _by_entry.copy().items():
        if now > load.until:
            end(entry)


def _is_gone(pid: int) -> bool:
    try:
        os.getpgid(pid)  # needs no permission, and keeps the interpreter lock
    except ProcessLookupError:
        return True
    return False
