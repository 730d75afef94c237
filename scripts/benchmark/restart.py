"""What a start and a crash cost, and a daemon that has nothing to do."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.support import crowd
from tests.support.hub import Hub
from tests.support.mount import Mount
from tests.support.system import cpu_seconds, rss

from .origin import CONNECTION_RATE, LATENCY, LINK_RATE
from .report import Target, print_table, progress

MAX_READY, MAX_PAUSE = 1, 1.5  # seconds
MAX_IDLE_MB, MAX_IDLE_PERCENT = 80, 0.1
MAX_REFETCH_MIB = 64
IDLE_SECONDS = 5
FILE_MIB = 512

READY = "ready, s"
PAUSE = "a reader's pause over a crash, s"
PAUSE_AFTER_FIND = "the same after `find` over the mount, s"
IDLE_MB = "idle after a start, MB"
USED_MB = "idle after a fetch, MB"
IDLE_PERCENT = "idle, % of a core"


def measure_restart(scratch: str, revisions: int, repeats: int) -> list[Target]:
    counts = sorted({min(10, revisions), revisions})
    few, *_ = columns = [_with_revisions(scratch, count, repeats) for count in counts]
    many = columns[-1]
    rows = [(case, *(f"{column[case]:.2f}" for column in columns)) for case in few]
    note = (
        f"Times are the median of {repeats}, and include the start of Python. The pause is from "
        "SIGKILL to the end of a first read of a cached file, with no delay before the next "
        f"daemon. Each revision has {len(crowd.FILES)} files."
    )
    print_table("Starts and crashes", note, ("", *(f"{n:,} revisions" for n in counts)), rows)
    limits = [
        (f"ready, {revisions:,} revisions", many[READY], MAX_READY, "s"),
        (f"pause, {revisions:,} revisions", many[PAUSE], MAX_PAUSE, "s"),
        (f"pause, {revisions:,} revisions, after `find`", many[PAUSE_AFTER_FIND], MAX_PAUSE, "s"),
        ("idle daemon", few[USED_MB], MAX_IDLE_MB, "MB"),
        (
            "idle daemon",
            max(few[IDLE_PERCENT], many[IDLE_PERCENT]),
            MAX_IDLE_PERCENT,
            "% of a core",
        ),
        ("refetched after a crash, kept mount", _refetched(scratch, True), MAX_REFETCH_MIB, "MiB"),
        ("refetched after a crash, new mount", _refetched(scratch, False), MAX_REFETCH_MIB, "MiB"),
    ]
    return [
        Target(subject, f"under {most} {unit}", f"{found:.2f} {unit}", found < most)
        for subject, found, most, unit in limits
    ]


@contextmanager
def _host(scratch: str, kept: bool) -> Iterator[tuple[Hub, Mount]]:
    with tempfile.TemporaryDirectory(prefix="modelfs-bench-", dir=scratch) as root, Hub() as hub:
        # An installed package has its bytecode.
        env = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": f"{root}/bytecode"}
        with Mount(Path(root), hub.url, env=env, kept=kept) as daemon:
            yield hub, daemon


def _with_revisions(scratch: str, count: int, repeats: int) -> dict[str, float]:
    progress(f"restart, {count:,} revisions")
    with _host(scratch, kept=True) as (hub, daemon):
        daemon.stop()
        crowd.fill_cache(daemon.cache, count)
        found = {READY: median(_ready(daemon) for _ in range(repeats))}
        found[IDLE_MB] = rss(daemon.pid) / 1e6
        hub.commit("bench/new", {"config.json": b"{}"})
        (daemon.model("bench/new") / "config.json").read_bytes()
        time.sleep(IDLE_SECONDS)
        cpu = cpu_seconds(daemon.pid)
        time.sleep(IDLE_SECONDS)
        found[IDLE_PERCENT] = 100 * (cpu_seconds(daemon.pid) - cpu) / IDLE_SECONDS
        found[USED_MB] = rss(daemon.pid) / 1e6
        file = daemon.model(crowd.repo_name(0)) / "config.json"
        found[PAUSE] = median(_pause(daemon, file) for _ in range(repeats))
        subprocess.run(["find", daemon.path], stdout=subprocess.DEVNULL, check=True)
        found[PAUSE_AFTER_FIND] = median(_pause(daemon, file) for _ in range(repeats))
        return found


def _ready(daemon: Mount) -> float:
    daemon.stop()
    began = time.perf_counter()
    daemon.start()
    return time.perf_counter() - began


def _pause(daemon: Mount, file: Path) -> float:
    began = time.perf_counter()
    daemon.replace()
    file.read_bytes()
    return time.perf_counter() - began


def _refetched(scratch: str, kept: bool) -> float:
    """MiB sent twice, when the daemon is killed halfway through a file on the shaped link."""
    progress(f"restart, a crash in a download, {'kept' if kept else 'new'} mount")
    with _host(scratch, kept) as (hub, daemon), ThreadPoolExecutor(1) as pool:
        (weights := daemon.root / "model.bin").touch()
        os.truncate(weights, FILE_MIB << 20)
        hub.commit("bench/large", {weights.name: weights})
        hub.shape(LATENCY, CONNECTION_RATE, LINK_RATE)
        read = ["cmp", weights, daemon.model("bench/large") / weights.name]
        reader = pool.submit(subprocess.run, read, capture_output=True, check=kept)
        while hub.sent() < FILE_MIB << 19 and not reader.done():
            time.sleep(0.005)
        daemon.kill()
        daemon.start()
        reader.result()
        subprocess.run(read, check=True)
        return hub.sent() / 2**20 - FILE_MIB
