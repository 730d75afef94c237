"""Reads of a cached model while the same mount fetches another file as fast as the link goes."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from .contenders import MODELFS, Arena
from .models import Model, write_model
from .origin import LINK_RATE, SETTLE_SECONDS
from .patterns import SINGLE
from .report import Target, print_table, progress
from .warm import load_seconds
from .workers import BenchmarkError

MAX_RATIO = 1.2
IDLE_READS = 9
UNDER_WAY = 0.1  # of the other file has been sent
PEER = "rclone-tuned"  # the plain one reads by one connection, which cannot fill the link


def measure_busy_link(
    arena: Arena, model: Model, names: Sequence[str], repeats: int
) -> list[Target]:
    rows, ratios = [], {}
    with tempfile.TemporaryDirectory(dir=arena.scratch) as root:
        # rclone mounts one repo, so the other file joins the model's.
        [other] = write_model(Path(root, "other"), model.size, 1).shards
        other = other.rename(other.with_name(f"other-{SINGLE}"))
        for file in model.folder.iterdir():
            (other.parent / file.name).unlink(missing_ok=True)
            (other.parent / file.name).hardlink_to(file)
        both = replace(model, repo=f"{model.repo}-busy")
        arena.origin.publish(both.repo, other.parent)
        for name in (name for name in (MODELFS, PEER) if name in names):
            progress(f"busy link, {model.title}, {name}")
            runs = [_run(arena, both, other, name) for _ in range(repeats)]
            idle, busy, rate = map(median, zip(*runs, strict=True))
            ratios[name] = busy / idle
            figures = f"{1000 * idle:.0f}", f"{1000 * busy:.0f}", f"{busy / idle:.2f}x"
            rows.append((name, *figures, f"{rate / 1e6:.0f}"))
    note = f"The read pattern; median of {repeats}. The link carries {LINK_RATE / 1e6:.0f} MB/s."
    head = ("", "idle, ms", "busy, ms", "", "fetched meanwhile, MB/s")
    print_table(f"A cached read beside a fetch, {model.title}", note, head, rows)
    subject, ratio = f"a cached read beside a fetch, {model.title}", ratios[MODELFS]
    return [
        Target(subject, f"at most {MAX_RATIO}x its idle time", f"{ratio:.2f}x", ratio <= MAX_RATIO)
    ]


def _run(arena: Arena, model: Model, other: Path, name: str) -> tuple[float, float, float]:
    """Seconds for a read on an idle link and on a busy one, and the busy link's rate."""
    size, fetcher = other.stat().st_size, arena.readers.workers[-1]
    with arena.start(name, model) as running:
        arena.origin.begin("uncapped")
        arena.readers.load(model, running.folder, "read")
        arena.origin.traffic(quiet=0.5)
        os.sync()
        idle = [load_seconds(arena, model, running.folder, "read") for _ in range(IDLE_READS)]
        arena.origin.begin("shaped")
        fetcher.submit("read_through", running.folder / other.name)
        deadline = time.monotonic() + SETTLE_SECONDS
        while (first := arena.origin.sent()) < UNDER_WAY * size:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{name} does not fetch the other file")
            time.sleep(0.01)
        began, busy = time.monotonic(), list[float]()
        while not busy or (
            arena.origin.sent() < (1 - UNDER_WAY) * size and time.monotonic() < deadline
        ):
            busy.append(load_seconds(arena, model, running.folder, "read"))
        rate = (arena.origin.sent() - first) / (time.monotonic() - began)
        fetcher.result()
    return median(idle), median(busy), rate
