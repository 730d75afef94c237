"""The usage folder in the cache, which keeps within a share of the limit.

The share is 16 units. Each of the three logs has a file and the one before it, the totals have a
file and its draft, and the rest is for the folder itself.
"""

import logging
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from modelfs.telemetry.totals import Totals
from modelfs.units import KIB

log = logging.getLogger(__name__)

FOLDER = "usage"
# Apart, so that commands push out no fetch, and an outsider's no command of the group's.
EVENTS, COMMANDS, OUTSIDERS = "events", "commands", "outsiders"

_LOG_UNITS = {EVENTS: 2, COMMANDS: 1, OUTSIDERS: 1}
_TOTALS_UNITS = 3
_PAGE = 4 * KIB


def _unit(limit: int) -> int:
    return _PAGE * max(1, min(128, limit // 256 // 16 // _PAGE))


def share(limit: int) -> int:
    """The most that the folder takes: 1/256 of the limit, from 64 KiB to 8 MiB."""
    return 16 * _unit(limit)


def totals_room(limit: int) -> int:
    return _TOTALS_UNITS * _unit(limit)


def size(cache_dir: Path) -> int:
    with suppress(OSError), os.scandir(cache_dir / FOLDER) as found:
        return sum(file.stat().st_size for file in found)
    return 0


class Files:
    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / FOLDER
        self._totals = self._folder / "totals.json"
        self._writing = threading.Lock()

    def load(self) -> Totals:
        try:
            return msgspec.json.decode(self._totals.read_bytes(), type=Totals)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            reason = getattr(error, "strerror", "it is damaged")
            log.warning("cannot read %s: %s; the totals begin again", self._totals, reason)
        return Totals()

    def write(self, limit: int, lines: Mapping[str, list[bytes]], totals: bytes | None) -> None:
        with self._writing:
            self._folder.mkdir(exist_ok=True)
            if totals:
                self._replace_totals(totals)
            for name, new in lines.items():
                self._append(name, new, _LOG_UNITS[name] * _unit(limit))

    def shrink(self, limit: int, totals: bytes) -> None:
        """Fit what was written under a higher limit."""
        with self._writing:
            for name, units in _LOG_UNITS.items():
                for path in self._log(name):
                    _keep_end(path, units * _unit(limit))
            with suppress(FileNotFoundError):
                self._totals.with_suffix(".new").unlink()
            with suppress(FileNotFoundError):
                if self._totals.stat().st_size > totals_room(limit):
                    self._replace_totals(totals)

    def _log(self, name: str) -> tuple[Path, Path]:
        return self._folder / f"{name}.jsonl", self._folder / f"{name}.1.jsonl"

    def _append(self, name: str, lines: Iterable[bytes], room: int) -> None:
        path, earlier = self._log(name)
        left = list(lines)[::-1]
        while True:
            with path.open("a+b") as file:
                if (end := file.tell()) and os.pread(file.fileno(), 1, end - 1) != b"\n":
                    left[-1] = b"\n" + left[-1].lstrip()  # a full disk tore the last line
                while left and (not end or end + len(left[-1]) <= room):
                    end += file.write(left.pop() if end else left.pop().lstrip())
            if not left:
                return
            path.replace(earlier)

    def _replace_totals(self, totals: bytes) -> None:
        with (draft := self._totals.with_suffix(".new")).open("wb") as file:
            file.write(totals)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._totals)


def _keep_end(path: Path, room: int) -> None:
    with suppress(FileNotFoundError), path.open("r+b") as file:
        if (over := file.seek(0, os.SEEK_END) - room) > 0:
            file.seek(over)
            kept = file.read().partition(b"\n")[2]
            file.seek(0)
            file.write(kept)
            file.truncate()
