"""What it costs to read one safetensors header with an empty cache."""

from collections.abc import Sequence
from itertools import product

from .contenders import MODELFS, Arena
from .models import Model
from .report import Target, print_table, progress
from .workers import BenchmarkError

METHODS = ("read", "safe_open")
MAX_MIB = 16


def measure_header(
    arena: Arena, model: Model, names: Sequence[str], links: Sequence[str]
) -> list[Target]:
    worker, shard = arena.readers.workers[0], model.shards[0]
    tensors = worker.run("header", shard, "read").checksum
    rows, ours = [], []
    for name, link, method in product(names, links, METHODS):
        progress(f"header, {model.title}, {link}, {name}, {method}")
        with arena.start(name, model) as running:
            arena.origin.begin(link)
            timing = worker.run("header", running.folder / shard.name, method)
            if timing.checksum != tensors:
                raise BenchmarkError(f"{name} gave a wrong header")
            mib = arena.origin.traffic(quiet=1.5).sent / 2**20
        rows.append((name, link, method, f"{timing.seconds:.2f}", f"{mib:.1f}"))
        if name == MODELFS:
            ours.append(mib)
    note = "Bytes are counted until the link has gone quiet."
    head = ("", "link", "by", "seconds", "MiB fetched")
    print_table(f"One header, cold, {model.title}", note, head, rows)
    if not ours:
        return []
    subject = f"one header, cold, {model.title}"
    return [Target(subject, f"at most {MAX_MIB} MiB", f"{max(ours):.1f} MiB", max(ours) <= MAX_MIB)]
