"""A small memory that forgets by age and by count."""

import threading
import time
from collections.abc import Hashable


class Recent[K: Hashable, V]:
    def __init__(self, most: int = 4096) -> None:
        self._most = most
        self._putting = threading.Lock()  # threads may put and get
        self._values: dict[K, tuple[float, V]] = {}

    def put(self, key: K, value: V, seconds: float) -> None:
        with self._putting:
            self._values.pop(key, None)
            self._values[key] = time.monotonic() + seconds, value
            if len(self._values) > self._most:
                del self._values[next(iter(self._values))]

    def get(self, key: K) -> V | None:
        found = self._values.get(key)
        return found[1] if found and found[0] > time.monotonic() else None

    def drop(self, key: K) -> None:
        self._values.pop(key, None)

    def clear(self) -> None:
        self._values.clear()

    def newest_first(self) -> list[tuple[K, V]]:
        now = time.monotonic()
        return [(key, value) for key, (end, value) in reversed(self._values.items()) if end > now]
