"""What usage events cost an open and a command, beside the same daemon with DO_NOT_TRACK."""

import os
import time
from collections.abc import Callable
from statistics import median

from tests.support.telemetry import Metrics

from .contenders import Arena
from .engines import FIRST_FILE, with_cached_model
from .models import Model
from .report import print_table, progress

OPENS = 2000


def measure_telemetry(arena: Arena, model: Model, repeats: int) -> None:
    progress(f"telemetry, {model.title}")
    metrics, rows = Metrics(), []
    with with_cached_model(arena, model, metrics.setting) as (running, daemon):

        def open_many() -> None:
            for _ in range(OPENS):
                os.close(os.open(running.folder / FIRST_FILE, os.O_RDONLY))

        for name, opt_out in (("events on", "0"), ("DO_NOT_TRACK", "1")):
            daemon.env |= {"DO_NOT_TRACK": opt_out, "MODELFS_DO_NOT_TRACK": None}
            daemon.restart()
            opens = _seconds(open_many, repeats) / OPENS
            others = (lambda: daemon.cli("status"), lambda: daemon.cli("usage"), metrics.text)
            times = (f"{_seconds(work, 3 * repeats) * 1e3:.0f}" for work in others)
            rows.append((name, f"{opens * 1e6:.0f}", *times))
    head = ("", "warm open and close, µs", "`status`, ms", "`usage`, ms", "a scrape, ms")
    print_table(f"Telemetry, {model.title}", "Medians, after one run to warm up.", head, rows)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.monotonic()
        work()
        times.append(time.monotonic() - start)
    return median(times[1:])
