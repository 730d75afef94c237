"""Lets the kernel read cache files directly (Linux 6.9+, CAP_SYS_ADMIN)."""

import errno
import fcntl
import logging
import struct
from io import FileIO
from pathlib import Path

from modelfs.cache.mapped import is_open_elsewhere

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
    def __init__(self, device: int, wanted: bool, offered: bool, sample: Path) -> None:
        """Tries it on `sample`, a file on the cache's disk."""
        self._device = device
        self.enabled = False
        if not wanted:
            self.reason = "passthrough is turned off in the settings"
        elif not offered:
            self.reason = "this kernel has no FUSE passthrough, which came in Linux 6.9"
        elif not _has_leases(sample):
            self.reason = "the cache's filesystem has no leases, which tell what is still mapped"
        else:
            try:
                with FileIO(sample) as file:
                    self.close(self._open(file))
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
        fcntl.ioctl(self._device, _BACKING_CLOSE, struct.pack("I", backing))

    def _open(self, file: FileIO) -> int:
        request = bytearray(struct.pack("iIQ", file.fileno(), 0, 0))
        return int(fcntl.ioctl(self._device, _BACKING_OPEN, request))
