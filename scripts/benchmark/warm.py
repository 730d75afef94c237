"""Loads of a cached model, in turns with the same files on local disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .contenders import LOCAL, MODELFS, MODELFS_SERVED, RCLONES, Arena, Running
from .models import Model
from .patterns import Pattern
from .report import Target, gb_a_second, lead_target, print_table, progress
from .results import PATTERN, WARM
from .workers import BenchmarkError

MIN_SPEED_RATIO = 0.95
COPIES_WITHIN = 0.1  # of one; far fewer means that something else left the page cache
FIRST_READS = 3
FIRST_LEAD, LATER_LEAD = 2, 5  # over rclone, without passthrough
PAIR_NOTE = "GB/s through the mount / on local disk: medians, with the number of turns."


@dataclass(frozen=True)
class Pair:
    """Median seconds."""

    local: float
    mount: float
    turns: int

    @property
    def ratio(self) -> float:
        return self.local / self.mount

    def describe(self, size: int) -> str:
        rates = f"{gb_a_second(size, self.mount)} / {gb_a_second(size, self.local)}"
        return f"{rates} = {self.ratio:.2f}x ({self.turns})"


@dataclass(frozen=True)
class Result:
    label: str
    pairs: dict[Pattern, Pair]
    first_read: float
    copies: float


def measure_warm(
    arena: Arena, model: Model, names: Sequence[str], patterns: Sequence[Pattern], repeats: int
) -> list[Target]:
    results = {name: _run(arena, model, name, patterns, repeats) for name in names}
    _print(model, patterns, results.values())
    served = list(_served_targets(model, results))
    if MODELFS not in results:
        return served
    ours = results[MODELFS]
    if PATTERN in patterns:
        seconds = {name: result.pairs[PATTERN].mount for name, result in results.items()}
        arena.record(model, WARM, seconds | {LOCAL: ours.pairs[PATTERN].local})
    return [
        speed_target(f"warm speed, {model.title}", ours.pairs),
        Target(
            f"copies in RAM, {model.title}",
            "1",
            f"{ours.copies:.2f}",
            abs(ours.copies - 1) < COPIES_WITHIN,
        ),
        *served,
    ]


def _served_targets(model: Model, results: Mapping[str, Result]) -> Iterator[Target]:
    peers = [results[name] for name in RCLONES if name in results]
    if peers and (ours := results.get(MODELFS_SERVED)):
        subject = f"without passthrough, {model.title}"
        first = min(peer.first_read for peer in peers) / ours.first_read
        yield lead_target(f"first read {subject}", FIRST_LEAD, "rclone", {"read": first})
        later: dict[str, float] = {
            pattern: min(peer.pairs[pattern].mount for peer in peers) / pair.mount
            for pattern, pair in ours.pairs.items()
        }
        yield lead_target(f"later reads {subject}", LATER_LEAD, "rclone", later)


def speed_target(subject: str, pairs: Mapping[Pattern, Pair]) -> Target:
    ratios: dict[str, float] = {pattern: pair.ratio for pattern, pair in pairs.items()}
    return lead_target(subject, MIN_SPEED_RATIO, LOCAL, ratios)


def _run(
    arena: Arena, model: Model, name: str, patterns: Sequence[Pattern], repeats: int
) -> Result:
    progress(f"warm, {model.title}, {name}")
    with arena.start(name, model) as running:
        label = name
        if running.daemon:
            label += f" ({running.daemon.json('status')['read_path']})"
        filled = fill(arena, model, running)

        copies = read_back(arena, model, running, patterns)
        pairs = {p: compare(arena, name, model, running.folder, p, repeats) for p in patterns}
        first_reads: list[float] = []
        while len(first_reads) < FIRST_READS and arena.has_time(name, first_reads):
            _drop(running.folder / shard.name for shard in model.shards)
            first_reads.append(load_seconds(arena, model, running.folder, "read"))
        if arena.origin.traffic(quiet=0).sent != filled:
            raise BenchmarkError(f"{name} fetched content during the warm loads")
        return Result(label, pairs, median(first_reads), copies)


def fill(arena: Arena, model: Model, running: Running) -> int:
    """Get the model into a mount's cache, and give the bytes that it took."""
    arena.origin.begin("uncapped")
    if running.daemon:
        running.daemon.cli("prefetch", model.repo)
    arena.readers.load(model, running.folder, "read")
    return arena.origin.traffic(quiet=0.5).sent


def forget(model: Model, running: Running) -> None:
    """Take the model out of the page cache: the mount's copy, its cache's and the local one."""
    _drop(running.folder / shard.name for shard in model.shards)
    _drop(path for path in running.cache.rglob("*") if path.is_file())
    _drop(model.shards)


def read_back(arena: Arena, model: Model, running: Running, patterns: Sequence[Pattern]) -> float:
    """Refill the page cache for both sides in one way, and give the mount's copies in RAM.

    How a file entered the page cache sets the size of its folios, and so the speed of mmap.
    """
    os.sync()
    forget(model, running)
    arena.readers.load(model, model.folder, "read")
    before = _page_cache_size()
    arena.readers.load(model, running.folder, "read")
    for pattern in patterns:
        arena.readers.load(model, running.folder, pattern)
    return (_page_cache_size() - before) / model.size


def compare(
    arena: Arena,
    name: str,
    model: Model,
    folder: Path,
    pattern: Pattern,
    repeats: int,
    before_each: Callable[[], None] = lambda: None,
) -> Pair:
    times: dict[Path, list[float]] = {model.folder: [], folder: []}
    for turn in range(repeats):
        if not arena.has_time(name, times[folder]):
            break
        for side in reversed(times) if turn % 2 else times:
            before_each()
            times[side].append(load_seconds(arena, model, side, pattern))
    return Pair(median(times[model.folder]), median(times[folder]), len(times[folder]))


def load_seconds(arena: Arena, model: Model, folder: Path, pattern: Pattern) -> float:
    return arena.readers.load(model, folder, pattern, check=False).seconds


def _drop(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _page_cache_size() -> int:
    return int(Path("/proc/meminfo").read_text().partition("\nCached:")[2].split()[0]) * 1024


def _print(model: Model, patterns: Sequence[Pattern], results: Iterable[Result]) -> None:
    note = (
        f"{PAIR_NOTE} A first read has "
        "the cache's file in the page cache, but not the mount's. Copies in RAM is the growth of "
        "the host's page cache over the model's size."
    )
    rows = [
        (
            result.label,
            *(pair.describe(model.size) for pair in result.pairs.values()),
            gb_a_second(model.size, result.first_read),
            f"{result.copies:.2f}",
        )
        for result in results
    ]
    print_table(f"Warm, {model.title}", note, ("", *patterns, "first read", "copies in RAM"), rows)
