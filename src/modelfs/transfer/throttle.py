"""The optional cap on bandwidth, shared by all transfers."""

import threading
import time


class Throttle:
    def __init__(self, rate: int) -> None:
        self.rate = rate  # bytes a second; 0: no cap
        self._free_at = 0.0
        self._lock = threading.Lock()

    def delay(self, size: int) -> float:
        """Book `size` bytes, and say how long to wait before reading them."""
        if not self.rate:
            return 0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.05) + size / self.rate
            return max(0, self._free_at - now)
