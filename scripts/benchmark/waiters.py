"""What a crowd of readers that wait for one build does to everyone else."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.support.mount import Mount

from .contenders import Arena
from .engines import FIRST_FILE, add_engine, recipe, with_cached_model
from .models import Model
from .report import Target, print_table, progress
from .workers import BenchmarkError, Worker

MIN_SPEED_RATIO = 0.9
MAX_KILL_SECONDS = 1
TURNS = 9
OPENS = 500
KILLS = 3  # in each round

# The builder is a worker fed through named pipes, so its build lasts as long as we like.
_SCRIPT = 'cd "$0"; exec "$1" -m benchmark.jobs < "$2/jobs" > "$2/answers"'


def measure_waiters(arena: Arena, model: Model, count: int, rounds: int) -> list[Target]:
    if os.geteuid() != 0:
        print("Waiters are not measured: only a root daemon's builders see the mount.\n")
        return []
    speeds: dict[str, dict[bool, list[float]]] = defaultdict(lambda: defaultdict(list))
    kills: list[float] = []
    with _endless_build(arena, model) as (folder, engine, builder):
        for _ in range(rounds):
            for crowded in (False, True):
                progress(f"waiters, {model.title}, {count if crowded else 'none'}")
                with _crowd(engine / FIRST_FILE, count if crowded else 0) as crowd:
                    for what, speed in _speeds(arena.readers.workers[0], builder, model, folder):
                        speeds[what][crowded].append(speed)
                    if any(waiter.poll() is not None for waiter in crowd):
                        raise BenchmarkError("a reader did not wait for the build")
                    kills += map(_kill, crowd[:: -(-count // KILLS)])
    rows, targets = [], []
    for what, found in speeds.items():
        calm, busy = median(found[False]), median(found[True])
        rows.append((what, f"{calm:.1f}", f"{busy:.1f}", ratio := f"{busy / calm:.2f}x"))
        goal = f"at least {MIN_SPEED_RATIO}x the speed with none"
        subject = f"{count} waiters: {what.partition(',')[0]}"
        targets.append(Target(subject, goal, ratio, busy / calm >= MIN_SPEED_RATIO))
    note = (
        f"A build runs throughout. Medians of {rounds * TURNS} turns, in {rounds} rounds without "
        f"and with the waiters. {len(kills)} waiters were killed, one at a time: the median took "
        f"{median(kills):.2f} s to go, and the slowest {max(kills):.2f} s."
    )
    head = ("", "no waiter", f"{count} waiters", "ratio")
    print_table(f"Readers that wait for a build, {model.title}", note, head, rows)
    subject, goal = f"{count} waiters: killing one", f"at most {MAX_KILL_SECONDS} s"
    return [*targets, Target(subject, goal, f"{max(kills):.2f} s", max(kills) <= MAX_KILL_SECONDS)]


def _speeds(
    reader: Worker, builder: Worker, model: Model, folder: Path
) -> Iterator[tuple[str, float]]:
    for _ in range(TURNS):
        for what, worker in (("cached reads", reader), ("the builder's reads", builder)):
            start, end, _ = worker.run("load", folder, "read", 0, False)
            yield f"{what}, GB/s", model.size / (end - start) / 1e9
        start, end, _ = reader.run("reopen", folder / model.shards[0].name, OPENS)
        yield "cached opens, thousands a second", OPENS / (end - start) / 1e3


@contextmanager
def _endless_build(arena: Arena, model: Model) -> Iterator[tuple[Path, Path, Worker]]:
    """The model's folder in the mount, the engine's, and the builder."""
    with tempfile.TemporaryDirectory(dir=arena.scratch) as pipes:
        os.chmod(pipes, 0o755)
        scripts = str(Path(__file__).resolve().parent.parent)
        command = ["sh", "-ec", _SCRIPT, scripts, sys.executable, pipes]
        config = recipe("endless", command, [scripts, sys.prefix, sys.base_prefix, pipes])
        with (
            open(_pipe(f"{pipes}/jobs"), "w") as jobs,
            open(_pipe(f"{pipes}/answers")) as answers,
            with_cached_model(arena, model, config) as (running, daemon),
        ):
            engine = add_engine(daemon, "endless", model)
            with _building(daemon, engine) as command_line:
                yield running.folder, engine, Worker(command_line, jobs, answers)


def _pipe(path: str) -> int:
    os.mkfifo(path)
    os.chmod(path, 0o666)
    return os.open(path, os.O_RDWR)


@contextmanager
def _building(daemon: Mount, engine: Path) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "modelfs", "engine", "build", str(engine)]
    env = daemon.environment() | {"MODELFS_MOUNT": str(daemon.path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _crowd(path: Path, count: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    crowd: list[subprocess.Popen[bytes]] = []
    try:
        crowd.extend(subprocess.Popen(["cat", path]) for _ in range(count))
        time.sleep(1)  # for the last of them to reach the daemon
        yield crowd
    finally:
        for waiter in crowd:
            waiter.kill()
    for waiter in crowd:
        _kill(waiter)


def _kill(waiter: subprocess.Popen[bytes]) -> float:
    start = time.monotonic()
    waiter.kill()
    while waiter.poll() is None:
        if time.monotonic() - start > 30:
            raise BenchmarkError("a waiter outlived SIGKILL by 30 s")
        time.sleep(0.002)
    return time.monotonic() - start
