"""transformers loads a cached model by name, in turns with a plain local Hugging Face cache."""

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.mount import clean_environment

from .contenders import MODELFS, Arena
from .models import Model
from .patterns import load
from .report import Target, print_table, progress
from .warm import MIN_SPEED_RATIO, read_back
from .workers import BenchmarkError, Worker, start_worker

TURNS = 5
PAST_LEASE = 1.1  # as for a new process, the kernel has to ask again what names mean


def measure_by_name(arena: Arena, shape: Model) -> list[Target]:
    """`shape` gives the size and the number of shards, of a model that transformers can load."""
    progress(f"by name, {shape.title}")
    env = clean_environment(arena.scratch, arena.origin.url())
    env |= {f"HF_HUB_DISABLE_{part}": "1" for part in ("XET", "TELEMETRY", "PROGRESS_BARS")}
    with (
        tempfile.TemporaryDirectory(dir=arena.scratch) as root,
        start_worker(env=env) as worker,
    ):
        repo, source, plain = f"{shape.repo}-llama", Path(root, "source"), Path(root, "plain")
        worker.run("write_llama", source, shape.size, len(shape.shards))
        arena.origin.publish(repo, source)
        arena.origin.begin("uncapped")
        worker.run("fill_cache", repo, plain)
        [folder] = plain.glob("*/snapshots/*")
        checksums = {pattern: load(folder, pattern).checksum for pattern in ("read", "mmap")}
        model = Model(repo, folder, sorted(folder.glob("*.safetensors")), checksums)
        title = model.title
        with arena.start(MODELFS, model) as running:
            assert running.daemon
            running.daemon.cli("prefetch", repo)
            read_back(arena, model, running, ["mmap"])
            local, ours = _compare(worker, repo, plain, running.daemon.path / "hub")
    print_table(
        f"Warm, by name, {title}",
        f"Milliseconds for `from_pretrained`, offline, and a sum of weights; median of {TURNS}.",
        ("a local cache", "hub/"),
        [(f"{1000 * local:.0f}", f"{1000 * ours:.0f}")],
    )
    ratio, goal = local / ours, f"at least {MIN_SPEED_RATIO}x a local cache"
    return [Target(f"by name, {title}", goal, f"{ratio:.2f}x", ratio >= MIN_SPEED_RATIO)]


def _compare(worker: Worker, repo: str, *caches: Path) -> list[float]:
    """Median seconds for each cache. The first loads, which import modules, are not counted."""
    if len({worker.run("from_pretrained", repo, cache).checksum for cache in caches}) > 1:
        raise BenchmarkError("a load by name got wrong weights")
    times: dict[Path, list[float]] = {cache: [] for cache in caches}
    for turn in range(TURNS):
        for cache in reversed(caches) if turn % 2 else caches:
            time.sleep(PAST_LEASE)
            timing = worker.run("from_pretrained", repo, cache)
            times[cache].append(timing.end - timing.start)
    return [median(seconds) for seconds in times.values()]
