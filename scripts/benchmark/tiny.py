"""Many tiny files, read one after another with an empty cache."""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .contenders import MODELFS, Arena, cpu_seconds
from .models import Model
from .report import Target, lead_target, print_table, progress
from .workers import BenchmarkError

PEER = "snapshot_download"
SIZES = (200, 8000)


def measure_tiny(arena: Arena, count: int, names: Sequence[str]) -> list[Target]:
    worker, title = arena.readers.workers[0], f"{count:,} tiny files"
    rows, times = [], {}
    with tempfile.TemporaryDirectory(dir=arena.scratch) as folder:
        model = _write(Path(folder), count)
        arena.origin.publish(model.repo, model.folder)
        checksum = worker.run("read_each", model.folder).checksum
        for name in (name for name in (MODELFS, PEER) if name in names):
            progress(f"{title}, {name}")
            with arena.start(name, model) as running:
                arena.origin.begin("shaped")
                before = cpu_seconds(running.pid)
                download = running.download() if running.download else None
                read = worker.run("read_each", running.folder)
                cpu = cpu_seconds(running.pid) - before
                calls = arena.origin.traffic(quiet=0.3).resolves
            if read.checksum != checksum:
                raise BenchmarkError(f"{name} gave wrong bytes for tiny files")
            times[name] = read.end - (download or read).start
            rows.append((name, f"{times[name]:.2f}", f"{1000 * cpu / count:.2f}", str(calls)))
    head = ("", "seconds", "CPU a file, ms", "resolves")
    print_table(f"Cold, {title}, shaped", "One run, in the order of their names.", head, rows)
    if PEER not in times:
        return []
    return [lead_target(f"cold, {title}", 1, PEER, {"read": times[PEER] / times[MODELFS]})]


def _write(folder: Path, count: int) -> Model:
    numbers = random.Random(0)
    files = [folder / f"{number:06}.json" for number in range(count)]
    for file in files:
        file.write_bytes(numbers.randbytes(numbers.randint(*SIZES)))
    return Model("bench/tiny", folder, files, {})
