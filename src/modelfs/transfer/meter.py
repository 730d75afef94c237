"""Measures the link, so that eviction knows how long a model takes to come back."""

import time

from modelfs.units import GB, MIB


class Meter:
    def __init__(self) -> None:
        self._bytes = self._seconds = 0.0
        self._last: tuple[float, int] | None = None

    def note(self, fetched: int, saturated: bool) -> float | None:
        """Bytes a second over the last few GB that came with every connection in use."""
        now = time.monotonic()
        if self._last and fetched > self._last[1]:
            self._seconds += now - self._last[0]
            self._bytes += fetched - self._last[1]
            self._last = None
        self._last = (self._last or (now, fetched)) if saturated else None
        if self._bytes > 4 * GB:
            self._bytes, self._seconds = self._bytes / 2, self._seconds / 2
        return self._bytes / self._seconds if self._bytes > 32 * MIB else None
