"""What the hooks leave for the recorder. `entry` is the key of a revision or an engine."""

from collections import deque
from collections.abc import Mapping

from msgspec import Struct

from modelfs.names import ENGINES
from modelfs.telemetry import metrics

ENGINE_KEY = f"/{ENGINES}/"

_MOST = 1 << 16


class Used(Struct):
    """A load opened a file for the first time."""

    entry: str
    cached: int  # bytes of it
    first: bool  # of this load's files


class Landed(Struct):
    entry: str
    digest: str
    path: str
    size: int
    requested: float  # by the monotonic clock
    arrived: float
    awaited: bool  # by a load that has opened the file


class Built(Struct):
    entry: str
    size: int
    seconds: float
    error: str | None


class Evicted(Struct):
    entry: str
    files: Mapping[str, int]  # bytes by digest


Fact = Used | Landed | Built | Evicted

queue = deque[Fact]()


def add(fact: Fact) -> None:
    if len(queue) < _MOST:
        queue.append(fact)
    else:
        metrics.LOST.values["queue",] += 1
