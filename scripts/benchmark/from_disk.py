"""Loads of a cached model that is not in RAM, in turns with the same files on local disk."""

import os
from collections.abc import Sequence
from functools import partial

from .contenders import MODELFS, Arena
from .models import Model
from .patterns import Pattern
from .report import Target, print_table, progress
from .warm import PAIR_NOTE, compare, fill, forget, speed_target


def measure_from_disk(
    arena: Arena, model: Model, patterns: Sequence[Pattern], repeats: int
) -> list[Target]:
    progress(f"from disk, {model.title}")
    with arena.start(MODELFS, model) as running:
        fill(arena, model, running)
        os.sync()
        drop = partial(forget, model, running)
        pairs = {
            pattern: compare(arena, MODELFS, model, running.folder, pattern, 2 * repeats, drop)
            for pattern in patterns
        }
    note = f"{PAIR_NOTE} These files leave the page cache before each load."
    row = (MODELFS, *(pair.describe(model.size) for pair in pairs.values()))
    print_table(f"Warm, from disk, {model.title}", note, ("", *patterns), [row])
    return [speed_target(f"warm speed from disk, {model.title}", pairs)]
