"""What modelfs adds to a build, and how fast the result reads. The builder is `cp`."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from tests.support.mount import Mount

from .contenders import MODELFS, Arena, Running
from .models import Model
from .patterns import Pattern
from .report import Target, print_table, progress
from .warm import PAIR_NOTE, compare, read_back, speed_target

MAX_OVERHEAD = 0.5
FIRST_FILE = "config.json"

# Each with the size of its output, and the part of the model that it copies.
COPIES = {"small": ("one small file", FIRST_FILE), "whole": ("as large as the model", ".")}


def recipe(name: str, command: Sequence[str], reads: Sequence[str] = ()) -> str:
    """TOML for a recipe whose option `run` does nothing but change the hash."""
    return (
        f"[recipes.{name}]\ncommand = {json.dumps(command)}\nreads = {json.dumps(reads)}\n"
        'version = ["cp", "--version"]\noptions = { run = 0 }\n'
    )


def add_engine(daemon: Mount, name: str, model: Model, run: int = 0) -> Path:
    return Path(daemon.cli("engine", "add", name, model.repo, "-o", f"run={run}").stdout.strip())


@contextmanager
def with_cached_model(arena: Arena, model: Model, config: str) -> Iterator[tuple[Running, Mount]]:
    with arena.start(MODELFS, model, config) as running:
        assert running.daemon
        arena.origin.begin("uncapped")
        running.daemon.cli("prefetch", model.repo)
        yield running, running.daemon


def measure_engines(
    arena: Arena, model: Model, patterns: Sequence[Pattern], repeats: int, warm_repeats: int
) -> list[Target]:
    config = "".join(recipe(name, _copy(name, "{model}", "{out}")) for name in COPIES)
    with with_cached_model(arena, model, config) as (running, daemon):
        targets = _first_access(arena, model, daemon, repeats)
        progress(f"engines, {model.title}, warm")
        engine = add_engine(daemon, "whole", model, repeats - 1)
        read_back(arena, model, replace(running, folder=engine), patterns)
        pairs = {p: compare(arena, MODELFS, model, engine, p, warm_repeats) for p in patterns}
    row = [pair.describe(model.size) for pair in pairs.values()]
    print_table(f"A built engine, {model.title}", PAIR_NOTE, patterns, [row])
    return [*targets, speed_target(f"a built engine, {model.title}", pairs)]


def _copy(name: str, model: str, out: str) -> list[str]:
    return ["cp", "-r", "--reflink=never", f"{model}/{COPIES[name][1]}", out]


def _first_access(arena: Arena, model: Model, daemon: Mount, repeats: int) -> list[Target]:
    rows, targets = [], []
    for name, (output, _) in COPIES.items():
        progress(f"engines, {model.title}, first access, {output}")
        alone, through = [], []
        for run in range(repeats):
            alone.append(_alone(arena, model, name))
            engine = add_engine(daemon, name, model, run)
            os.sync()
            timing = arena.readers.workers[0].run("first_byte", engine / FIRST_FILE)
            through.append(timing.seconds)
            if run < repeats - 1:
                daemon.cli("rm", engine)
        added = median(through) - median(alone)
        rows.append((output, _spread(alone), _spread(through), f"{added:+.2f}"))
        subject, goal = f"first access, output {output}", f"the builder + {MAX_OVERHEAD} s"
        targets.append(Target(subject, goal, f"{added:+.2f} s", added <= MAX_OVERHEAD))
    note = (
        f"Seconds to the first byte of an engine that is not built, median of {repeats} with the "
        "range. The model is cached, and the builder is `cp`."
    )
    head = ("output", "the builder alone", "through the mount", "added")
    print_table(f"First access to an engine, {model.title}", note, head, rows)
    return targets


def _alone(arena: Arena, model: Model, name: str) -> float:
    with tempfile.TemporaryDirectory(dir=arena.scratch) as out:
        os.sync()
        start = time.monotonic()
        subprocess.run(_copy(name, str(model.folder), out), check=True)
        return time.monotonic() - start


def _spread(seconds: Sequence[float]) -> str:
    return f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
