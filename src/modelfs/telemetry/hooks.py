"""What the core tells telemetry. A hook never raises or waits, and any thread may call it.

Each only adds to numbers and queues in memory. The interpreter switches no thread in the middle
of `values[key] += 1`, so there is no lock to wait for.
"""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, Protocol

from modelfs.digest import Digest
from modelfs.errors import ModelfsError, by_name
from modelfs.telemetry import facts, loads, metrics
from modelfs.telemetry.settings import is_tracking

log = logging.getLogger(__name__)


TRACKING = is_tracking()
_SHORTEST_WAIT = 0.001  # seconds; a call that is done sooner had its bytes at hand

_waits: dict[object, tuple[str, float]] = {}


class Content(Protocol):
    verified: bool

    @property
    def present(self) -> int: ...


def harmless[**P](work: Callable[P, None]) -> Callable[P, None]:
    """Its first fault is logged, and none reaches the caller."""
    failed = False

    @functools.wraps(work)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> None:
        nonlocal failed
        try:
            work(*arguments, **keywords)
        except Exception:
            if not failed:
                failed = True
                log.exception("internal error in telemetry")

    return guarded


@harmless
def opened(entry: str, digest: Digest, pid: int, content: Content | None) -> None:
    size, hit = digest.size, content is not None and content.verified
    key = _kind(entry), "hit" if hit else "miss"
    metrics.OPENS.values[key] += 1
    metrics.OPENED_BYTES.values[key] += size
    if TRACKING:
        loads.note_open(entry, digest, pid, size if hit else content.present if content else 0)


@harmless
def landed(entry: str, digest: str, path: str, size: int, requested: float) -> None:
    """Some blocks came, by a request that was made at this time on the monotonic clock."""
    if TRACKING:
        awaited = loads.note_block(entry, digest)
        facts.add(facts.Landed(entry, digest, path, size, requested, time.monotonic(), awaited))


@harmless
def built(engine: str, size: int, seconds: float, error: ModelfsError | None = None) -> None:
    """`engine` is its hash."""
    metrics.BUILD_SECONDS.observe(("failed" if error else "built",), seconds)
    if TRACKING:
        cause = _cause(error) if error else None
        facts.add(facts.Built(facts.ENGINE_KEY + engine, size, seconds, cause))


@harmless
def evicted(entry: str, files: Mapping[str, int]) -> None:
    """`files` are the bytes that leave the disk, by digest."""
    if not (size := sum(files.values())):
        return
    key = (_kind(entry),)
    metrics.EVICTIONS.values[key] += 1
    metrics.EVICTED_BYTES.values[key] += size
    if TRACKING:
        loads.end(entry)
        facts.add(facts.Evicted(entry, files))


@harmless
def call_failed(error: ModelfsError) -> None:
    key = (_cause(error),)
    metrics.ERRORS.values[key] += 1


@harmless
def fetch_failed(error: ModelfsError) -> None:
    key = (_cause(error),)
    metrics.FETCH_ERRORS.values[key] += 1


@contextmanager
def waiting(stage: Literal["open", "read", "build"]) -> Iterator[None]:
    _waits[token := object()] = stage, time.monotonic()
    try:
        yield
    finally:
        if (seconds := time.monotonic() - _waits.pop(token)[1]) >= _SHORTEST_WAIT:
            metrics.WAIT_SECONDS.observe((stage,), seconds)


def measure_waits() -> None:
    now, waits = time.monotonic(), _waits.copy().values()
    for key in metrics.WAITING.values:
        ages = [now - began for stage, began in waits if (stage,) == key]
        metrics.WAITING.values[key] = len(ages)
        metrics.LONGEST_WAIT.values[key] = max(ages, default=0)


def _kind(entry: str) -> str:
    return "engine" if entry.startswith(facts.ENGINE_KEY) else "model"


def _cause(error: ModelfsError) -> str:
    return by_name(type(error).__name__).__name__
