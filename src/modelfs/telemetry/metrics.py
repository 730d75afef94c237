"""Every metric. Each label's values are listed here, so no name can become one.

The values are plain numbers, which cost next to nothing where nobody scrapes them.
"""

import itertools
from bisect import bisect_left
from collections.abc import Sequence

from modelfs import errors

Labels = tuple[str, ...]

ALL: list[Metric] = []


class Metric:
    """Its `values` are by the labels' values, in their order, and all begin at zero."""

    def __init__(self, name: str, meaning: str, **labels: Sequence[str]) -> None:
        self.name = f"modelfs_{name}"
        self.meaning = meaning
        self.labels = tuple(labels)
        self.values: dict[Labels, float] = dict.fromkeys(itertools.product(*labels.values()), 0)
        ALL.append(self)


class Counter(Metric):
    pass


class Gauge(Metric):
    pass


class Histogram(Metric):
    """Of seconds. Its `values` are the sums."""

    def __init__(
        self, name: str, meaning: str, bounds: Sequence[float], **labels: Sequence[str]
    ) -> None:
        super().__init__(name, meaning, **labels)
        self.bounds = (*bounds, float("inf"))
        self.counts = {key: [0] * len(self.bounds) for key in self.values}

    def observe(self, key: Labels, seconds: float) -> None:
        self.counts[key][bisect_left(self.bounds, seconds)] += 1
        self.values[key] += seconds


_KINDS = ("model", "engine")
_RESULTS = ("hit", "miss")
_WAITS = ("open", "read", "build")
_CAUSES = [name for name in vars(errors) if errors.by_name(name).__name__ == name]

OPENS = Counter(
    "opens_total", "Files opened. A hit was whole in the cache.", kind=_KINDS, result=_RESULTS
)
OPENED_BYTES = Counter(
    "opened_bytes_total", "The sizes of the files opened.", kind=_KINDS, result=_RESULTS
)
FETCHED_BYTES = Counter("fetched_bytes_total", "Bytes that came from origins.")
SERVED_READS = Counter("served_reads_total", "Reads that went through the daemon.")
WAIT_SECONDS = Histogram(
    "wait_seconds",
    "Waits for a fetch or a build that have ended.",
    (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 1800),
    stage=_WAITS,
)
WAITING = Gauge("waiting", "Calls that wait now.", stage=_WAITS)
LONGEST_WAIT = Gauge("longest_wait_seconds", "The age of the oldest of those.", stage=_WAITS)
EVICTIONS = Counter("evictions_total", "Evictions, of an entry or a part of one.", kind=_KINDS)
EVICTED_BYTES = Counter("evicted_bytes_total", "Bytes that evictions freed.", kind=_KINDS)
BUILD_SECONDS = Histogram(
    "build_seconds",
    "Builds that have ended.",
    (1, 5, 15, 60, 300, 900, 3600, 14400),
    result=("built", "failed"),
)
BUILDS = Gauge("builds", "Builds under way.", state=("queued", "building"))
ERRORS = Counter("errors_total", "Filesystem calls that failed.", cause=_CAUSES)
FETCH_ERRORS = Counter(
    "fetch_errors_total", "Failed requests and checks of content, retried or not.", cause=_CAUSES
)
LIMIT = Gauge("cache_limit_bytes", "The cache's limit.")
USED = Gauge("cache_used_bytes", "What the cache holds.")
RESERVED = Gauge("cache_reserved_bytes", "What is open or pinned, and cannot be evicted.")
MODELS = Gauge("cached_models", "Revisions with files in the cache.")
OPEN_FILES = Gauge("open_files", "Handles that are open.")
TRANSFERS = Gauge("transfers", "Files that are being fetched.")
PASSTHROUGH = Gauge("passthrough", "1 if the kernel reads complete files without the daemon.")
LOST = Counter(
    "telemetry_lost_total",
    "Lines and records that were dropped.",
    at=("stderr", "log", "rate_limit", "queue"),
)
