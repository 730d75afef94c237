"""Gives each errno its words: one log line, which `modelfs why` can repeat."""

import errno
import logging

from modelfs.errors import ModelfsError, NotFound
from modelfs.recent import Recent
from modelfs.telemetry import hooks

log = logging.getLogger(__name__)

_QUIET = 60  # seconds for which the same line is not logged again
_REMEMBER = 24 * 3600


class Failures:
    def __init__(self) -> None:
        self._logged = Recent[tuple[str, str], bool]()
        self._of_files = Recent[str, ModelfsError]()

    def log(self, path: str, error: ModelfsError, code: int | None = None) -> None:
        hooks.call_failed(error)
        if not self._logged.get((path, error.cause)):
            self._logged.put((path, error.cause), True, _QUIET)
            level = logging.INFO if isinstance(error, NotFound) else logging.WARNING
            log.log(level, "%s: %s: %s", path, errno.errorcode[code or error.errno], error)

    def remember(self, path: str, error: ModelfsError) -> None:
        """An open or read failed in a way that looking at the path again may not show."""
        self._of_files.put(path, error, _REMEMBER)

    def forget(self, path: str) -> None:
        self._of_files.drop(path)

    def under(self, path: str) -> list[tuple[str, ModelfsError]]:
        """Failures of this file or of files in this folder, the latest first."""
        failures = self._of_files.newest_first()
        return [(file, error) for file, error in failures if f"{file}/".startswith(f"{path}/")]
