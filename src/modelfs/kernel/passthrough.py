"""Lets the kernel read cache files directly (Linux 6.9+, CAP_SYS_ADMIN)."""

import errno
import fcntl
import logging
import struct
from collections.abc import Container
from contextlib import suppress
from io import FileIO
from pathlib import Path

from modelfs.cache.mapped import is_open_elsewhere
from modelfs.config import Config
from modelfs.kernel.connection import Connection

log = logging.getLogger(__name__)

_BACKING_OPEN, _BACKING_CLOSE = 0x4010E501, 0x4004E502
_REASONS = {
    errno.EPERM: "passthrough needs CAP_SYS_ADMIN; run as root, or use modelfs install",
    errno.ELOOP: "the cache is on a stacked filesystem; move it to a plain disk",
}


def _has_leases(sample: Path) -> bool:
    try:
        return not is_open_elsewhere(sample)
    except OSError:
        return False


class Passthrough:
    def __init__(self, connection: Connection, config: Config) -> None:
        """Tries it on a file of the cache's disk."""
        self._device = connection.device
        self._newest = 0  # the kernel counts backing ids up
        self.enabled = False
        sample = config.cache_dir / "FORMAT"
        if not config.passthrough:
            self.reason = "passthrough is turned off in the settings"
        elif not connection.facts.stack_depth:
            self.reason = "passthrough was off when the mount was made; stop and start the service"
        elif not connection.facts.passthrough:
            self.reason = "this kernel has no FUSE passthrough, which came in Linux 6.9"
        elif not _has_leases(sample):
            self.reason = "the cache's filesystem has no leases, which tell what is still mapped"
        else:
            try:
                with FileIO(sample) as file:
                    self._newest = self._open(file)
                self.close(self._newest)
                self.enabled = True
                self.reason = "the kernel reads complete files straight from the cache"
            except OSError as error:
                refused = f"the kernel refuses passthrough: {error.strerror}"
                self.reason = _REASONS.get(error.errno or 0, refused)

    def open(self, file: FileIO) -> int | None:
        """A backing id, which keeps the file's disk space until it is closed."""
        try:
            return self._open(file)
        except OSError as error:
            log.warning("serving a file that the kernel will not pass through: %s", error.strerror)
            return None

    def close(self, backing: int) -> None:
        with suppress(FileNotFoundError):  # the last daemon closed it, and died before it said so
            fcntl.ioctl(self._device, _BACKING_CLOSE, struct.pack("I", backing))

    def close_strays(self, known: Container[int | None]) -> None:
        """A daemon may die between getting an id and noting it. That id is among the newest."""
        for backing in range(max(1, self._newest - 256), self._newest):
            if backing not in known:
                self.close(backing)

    def _open(self, file: FileIO) -> int:
        request = bytearray(struct.pack("iIQ", file.fileno(), 0, 0))
        return int(fcntl.ioctl(self._device, _BACKING_OPEN, request))
