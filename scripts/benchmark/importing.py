"""`modelfs import` against hashing the same files on all cores, and against copying them."""

import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from .contenders import MODELFS, Arena
from .models import Model
from .report import Target, gb_a_second, print_table, progress
from .workers import BenchmarkError

MAX_RATIO = 1.25
SMALL_SIZE = 64 << 10
MOST_SMALL_FILES = 2000


def measure_import(arena: Arena, model: Model, repeats: int) -> list[Target]:
    small, count = arena.scratch / "small-files", min(MOST_SMALL_FILES, model.size // SMALL_SIZE)
    small.mkdir()
    for number in range(count):
        (small / str(number)).write_bytes(os.urandom(SMALL_SIZE))
    os.sync()
    rows, ratios = [], []
    for title, folder in ((model.title, model.folder), (f"{count} files of 64 KiB", small)):
        progress(f"import, {title}")
        size = sum(file.stat().st_size for file in folder.iterdir())
        hashing = median(_timed(partial(_hash_all, folder)) for _ in range(repeats))
        copying = median(_copy(folder, arena.scratch / "copy") for _ in range(repeats))
        runs = [_import(arena, model, folder, size) for _ in range(repeats)]
        ours, how = median(seconds for seconds, _ in runs), runs[0][1]
        for name, seconds in (
            ("SHA-256 on all cores", hashing),
            ("cp --reflink=auto and sync, unchecked", copying),
            (f"modelfs import, {how}", ours),
        ):
            rows.append((title, name, f"{seconds:.2f}", gb_a_second(size, seconds)))
        ratios.append((ours / hashing, how))
    shutil.rmtree(small)
    note = (
        f"Median of {repeats}, with the source in the page cache. An import ends when its files "
        "are durable; the time that the command takes to start is left out."
    )
    print_table("Import", note, ("files", "", "seconds", "GB/s"), rows)
    ratio, how = ratios[0]
    goal = f"at most {MAX_RATIO}x hashing on all cores"
    return [Target(f"import, {model.title}", goal, f"{ratio:.2f}x, {how}", ratio <= MAX_RATIO)]


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _hash_all(folder: Path) -> None:
    def digest(path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            hashlib.file_digest(file, "sha256")

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(digest, folder.iterdir()))


def _copy(folder: Path, target: Path) -> float:
    command = ["sh", "-c", 'cp -r --reflink=auto "$0" "$1" && sync -f "$1"', folder, target]
    seconds = _timed(partial(subprocess.run, command, check=True))
    shutil.rmtree(target)
    return seconds


def _import(arena: Arena, model: Model, folder: Path, size: int) -> tuple[float, str]:
    with arena.start(MODELFS, model) as running:
        assert running.daemon
        start = _timed(partial(running.daemon.cli, "ls"))
        began = time.perf_counter()
        done = running.daemon.json("import", folder, "--name", "bench/imported")
        seconds = time.perf_counter() - began - start
    if done["copied"] + done["reflinked"] != size:
        raise BenchmarkError("modelfs import left files out")
    return max(seconds, 1e-3), "by reflink" if done["reflinked"] else "by copy"
