"""How soon to try again, and how long to go on trying."""

import random
import time

from modelfs.errors import ModelfsError, Unavailable


def back_off(failures: int) -> float:
    return min(4.0, 0.1 * 2.0 ** min(failures, 8)) * random.uniform(0.5, 1)


class Patience:
    """A wait that runs out after `seconds` without progress.

    A server that says when to come back is believed once, if that is at most `longest` away.
    """

    def __init__(self, seconds: float, longest: float) -> None:
        self._seconds = seconds
        self._longest = longest
        self._since = time.monotonic()
        self._pause = 0.0

    def progress(self, at: float) -> None:
        if at > self._since:
            self._since, self._pause = at, 0

    def left(self, error: ModelfsError | None = None) -> float:
        if isinstance(error, Unavailable) and error.retry_after > self._longest + 1:
            return 0
        if isinstance(error, Unavailable) and not self._pause:
            self._pause = error.retry_after
        return self._since + self._pause + self._seconds - time.monotonic()
