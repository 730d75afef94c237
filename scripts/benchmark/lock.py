"""How long the daemon holds its interpreter lock for each GB that it fetches over TLS.

Only one thread has the lock at a time, so no number of cores gets past one GB in that time.
py-spy samples the daemon from outside. A thread that lost its core while it had the lock would
count too, so the daemon runs on one core under first-in, first-out scheduling, where none does.
Handing the lock between cores then costs nothing, so a real host stays below this ceiling.

A request and a wake-up cost the same on a slow connection as on a fast one, which carries more for
each. So two connections here are the nearest to many on a fast link; the verdict is on both.
"""

import os
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from statistics import median

from .contenders import MODELFS, Arena, cpu_seconds
from .models import Model
from .report import Target, print_table, progress
from .tls import over_tls
from .workers import BenchmarkError

MIN_CEILING = 5  # GB/s
RATE = 500  # samples a second
WAYS = ("prefetch", "mmap")
SETUPS = {  # and whether each is like a host with many cores
    "no TLS worker": ("tls_workers = 0", False),
    "no TLS worker, 2 connections": ("tls_workers = 0\nconnections = 2", False),
    "a TLS worker": ("tls_workers = 1", True),
    "a TLS worker, 2 connections": ("tls_workers = 1\nconnections = 2", True),
}


def measure_lock(plain: Arena, model: Model, repeats: int) -> list[Target]:
    spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if not spy or os.geteuid() or os.process_cpu_count() < 2:
        print("Measuring the interpreter lock takes py-spy, root and two cores.\n")
        return []
    rows, ceilings = [], {}
    with over_tls(plain, model) as arena:
        for (setup, (config, counts)), way in product(SETUPS.items(), WAYS):
            progress(f"lock, {model.title}, {setup}, {way}")
            runs = [_run(arena, model, spy, way, config) for _ in range(repeats)]
            held, cpu = (median(column) / (model.size / 1e9) for column in zip(*runs, strict=True))
            ceilings |= {f"{setup}, {way}": 1 / held} if counts else {}
            rows.append((setup, way, f"{cpu:.2f}", f"{held:.3f}", f"{1 / held:.1f}"))
    note = f"Over TLS with no cap, by `py-spy record --gil`; median of {repeats}."
    head = ("", "", "the daemon's CPU, s/GB", "lock held, s/GB", "ceiling, GB/s")
    print_table(f"The interpreter lock, {model.title}", note, head, rows)
    measured = "; ".join(f"{case} {ceiling:.1f} GB/s" for case, ceiling in ceilings.items())
    met = min(ceilings.values()) >= MIN_CEILING
    return [Target(f"the lock's ceiling, {model.title}", f"{MIN_CEILING} GB/s", measured, met)]


def _run(arena: Arena, model: Model, spy: str, way: str, config: str) -> tuple[float, float]:
    """Seconds with the lock, and seconds of CPU."""
    stacks = arena.scratch / "stacks"
    with arena.start(MODELFS, model, config) as running:
        assert running.daemon
        arena.origin.begin("uncapped")
        (running.folder / "config.json").read_bytes()  # starts the worker, which stays free
        with _sampling(spy, running.pid, stacks):
            before = cpu_seconds(running.pid)
            if way == "prefetch":
                running.daemon.cli("prefetch", model.repo)
            else:
                arena.readers.load(model, running.folder, "mmap")
            cpu = cpu_seconds(running.pid) - before
    samples = sum(int(line.rpartition(" ")[2]) for line in stacks.read_text().splitlines())
    return max(1, samples) / RATE, cpu


@contextmanager
def _sampling(spy: str, pid: int, stacks: Path) -> Iterator[None]:
    command = [spy, "record", "--gil", "--nonblocking", "--format", "raw", "--rate", str(RATE)]
    command += ["--pid", str(pid), "--output", str(stacks)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            if not any("Sampling" in line for line in process.stdout):
                raise BenchmarkError("py-spy cannot sample the daemon")
            core, *others = os.sched_getaffinity(0)
            _dedicate(process.pid, others)
            _dedicate(pid, [core])
            yield
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()


def _dedicate(pid: int, cores: list[int]) -> None:
    """New threads inherit this."""
    for thread in map(int, os.listdir(f"/proc/{pid}/task")):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)
            os.sched_setscheduler(thread, os.SCHED_FIFO, os.sched_param(1))
