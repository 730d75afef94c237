"""Real loads by transformers' `from_pretrained`. Through modelfs they go by name, under hub/."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from .cold import start_cold
from .contenders import MODELFS, Arena, Running, client_environment
from .models import Model
from .patterns import load
from .report import Target, lead_target, print_table, progress, spread
from .warm import MIN_SPEED_RATIO, read_back
from .workers import BenchmarkError, Worker, start_worker

TURNS = 5
PAST_LEASE = 1.1  # as for a new process, the kernel has to ask again what names mean


@dataclass(frozen=True)
class Loader:
    """A process that has loaded the model once, and so has imported all that it takes."""

    worker: Worker
    device: str | None
    checksum: int

    @property
    def title(self) -> str:
        return f"from_pretrained into {self.device}" if self.device else "from_pretrained"

    def seconds(self, name: str | Path, cache: Path | None = None) -> float:
        timing = self.worker.run("from_pretrained", name, self.device, cache)
        if timing.checksum != self.checksum:
            raise BenchmarkError(f"from_pretrained got wrong weights from {cache or name}")
        return timing.seconds


def measure_by_name(
    arena: Arena,
    size: int,
    shards: int,
    names: Sequence[str],
    links: Sequence[str],
    repeats: int,
    device: str | None,
) -> Iterator[Target]:
    with (
        tempfile.TemporaryDirectory(dir=arena.scratch) as root,
        start_worker(env=client_environment(arena.scratch, arena.origin.url())) as worker,
    ):
        repo, source, plain = f"bench/llama-{size}-{shards}", Path(root, "llama"), Path(root, "hf")
        worker.run("write_llama", source, size, shards)
        arena.origin.publish(repo, source)
        checksums = {pattern: load(source, pattern).checksum for pattern in ("read", "mmap")}
        files = sorted(file.name for file in source.glob("*.safetensors"))
        model = Model(repo, source, [source / name for name in files], checksums)
        loader = Loader(worker, device, worker.run("from_pretrained", source, device).checksum)
        for link in links:
            yield from _cold(arena, loader, model, link, names, repeats)

        arena.origin.begin("uncapped")
        worker.run("fill_cache", repo, plain)
        [folder] = plain.glob("*/snapshots/*")
        local = Model(repo, folder, [folder / name for name in files], checksums)
        yield _warm(arena, loader, local, plain)


def _cold(
    arena: Arena, loader: Loader, model: Model, link: str, names: Sequence[str], repeats: int
) -> Iterator[Target]:
    case, times = f"{model.title}, {link}", defaultdict[str, list[float]](list)
    for _, name in product(range(repeats), arena.entrants(names, model, link)):
        if arena.has_time(name, times[name]):
            with start_cold(arena, model, link, name) as running:
                times[name].append(_cold_seconds(loader, model, running))
            progress(f"{loader.title}, cold, {case}, {name}: {times[name][-1]:.2f} s")
    note = "The load and a sum of weights; the median, with the range. The peers load by path."
    rows = [(name, str(len(found)), spread(found)) for name, found in times.items()]
    print_table(f"{loader.title}, cold, {case}", note, ("", "runs", "seconds"), rows)
    ours = median(times.pop(MODELFS))
    if times:
        best = min(times, key=lambda name: median(times[name]))
        ratios = {best: median(times[best]) / ours}
        yield lead_target(f"{loader.title}, cold, {case}", 1, "the fastest peer", ratios)


def _cold_seconds(loader: Loader, model: Model, running: Running) -> float:
    if running.daemon:
        return loader.seconds(model.repo, running.daemon.path / "hub")
    download = running.download().seconds if running.download else 0
    return download + loader.seconds(running.folder)


def _warm(arena: Arena, loader: Loader, model: Model, plain: Path) -> Target:
    """In turns with a plain Hugging Face cache. The first load from each is not counted."""
    progress(f"{loader.title}, warm, {model.title}")
    with arena.start(MODELFS, model) as running:
        assert running.daemon
        running.daemon.cli("prefetch", model.repo)
        read_back(arena, model, running, ["mmap"])
        times: dict[Path, list[float]] = {plain: [], running.daemon.path / "hub": []}
        for cache in times:
            loader.seconds(model.repo, cache)
        for turn in range(TURNS):
            for cache in reversed(times) if turn % 2 else times:
                time.sleep(PAST_LEASE)
                times[cache].append(loader.seconds(model.repo, cache))
    local, ours = map(median, times.values())
    print_table(
        f"{loader.title}, warm, {model.title}",
        f"Milliseconds for the load, by name and offline, and a sum of weights; median of {TURNS}.",
        ("a local cache", "hub/"),
        [(f"{1000 * local:.0f}", f"{1000 * ours:.0f}")],
    )
    subject = f"{loader.title}, warm, {model.title}"
    return lead_target(subject, MIN_SPEED_RATIO, "a local cache", {"by name": local / ours})
