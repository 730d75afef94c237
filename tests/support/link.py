"""A network link with latency, a rate for each connection and a rate for all of them."""

import math
import threading
import time

# Time lost to a late wake-up may be made good up to this much. It is the only burst credit.
SLACK = 0.004
SLICE_SECONDS = 0.01
MAX_SLICE = 1 << 20


class Link:
    def __init__(
        self, latency: float = 0, per_connection: float | None = None, total: float | None = None
    ):
        self.latency = latency
        self._per_connection = per_connection or math.inf
        self._total = total or math.inf
        slowest = min(self._per_connection, self._total / 4)
        self.slice = int(max(1, min(MAX_SLICE, slowest * SLICE_SECONDS)))
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, size: int, previous: float) -> float:
        """Sleep until `size` bytes would have crossed the link.

        `previous` is the start of the body for its first slice, then this method's last result.
        """
        now = time.monotonic()
        with self._lock:
            shared = self._free_at = max(self._free_at, now - SLACK) + size / self._total
        own = max(previous, now - SLACK) + size / self._per_connection
        if (delay := max(shared, own) - now) > 0:
            time.sleep(delay)
        return own
