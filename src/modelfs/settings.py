"""The settings of a running daemon: a bad file never takes the place of a good one."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from modelfs import config, local_stores
from modelfs.config import Config
from modelfs.errors import BadInput
from modelfs.journal import Journal, Notes

log = logging.getLogger(__name__)

# These are built into the daemon's parts as it starts.
_NEED_A_RESTART = (
    *("cache_dir", "passthrough", "group", "connections", "bandwidth"),
    *("stall_timeout", "builds", "tls_workers"),
)


class Settings:
    config: Config

    def __init__(self, file: Path | None, flags: Mapping[str, str | None]) -> None:
        self._file = file
        self._flags = flags

    @property
    def file(self) -> Path | None:
        return config.find(self._file)

    def load(self, journal: Journal, point: Path) -> Config:
        """On a mount that is taken over, the last good file stands in for a bad one."""
        self._point = point
        self._notes: Notes[int, str] = journal.notes("config", str)
        try:
            self.config = self._read()
        except BadInput as error:
            if (text := self._notes.read().get(0)) is None:
                raise
            log.error("keeping the earlier settings: %s", error)
            self.config = self._parse(text)
        return self.config

    def reload(self) -> tuple[list[str], list[str]]:
        """The settings that have changed, and those that will at the next restart."""
        new, applied, waiting = self._read(), list[str](), list[str]()
        for name in (field.name for field in dataclasses.fields(Config)):
            if getattr(new, name) != getattr(self.config, name):
                (waiting if name in _NEED_A_RESTART else applied).append(name)
        for name in applied:
            setattr(self.config, name, getattr(new, name))
        return applied, waiting

    def _read(self) -> Config:
        found = self._parse(text := config.read(config.find(self._file)))
        self._notes.put(0, text)
        return found

    def _parse(self, text: str) -> Config:
        found = config.parse(config.find(self._file), text, self._flags)
        found.cache_dir = _apart(found.cache_dir, self._point)
        local_stores.check_apart(found, self._point)
        return found


def _apart(cache_dir: Path, point: Path) -> Path:
    """Its real path. The daemon would wait for itself if it so much as looked into its mount."""
    if (real := local_stores.real_path(cache_dir, point)).is_relative_to(point):
        raise BadInput(f"the cache folder {cache_dir} is inside the mount", "choose one outside it")
    if point.is_relative_to(real):
        raise BadInput(f"the mount point {point} is inside the cache", "choose one outside it")
    return real
