"""Whether time and memory grow faster than the job: each case at one size, and at ten times it."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support import crowd
from tests.support.disks import disk
from tests.support.hub import Hub
from tests.support.mount import Mount
from tests.support.system import cpu_seconds

from .report import Target, print_table, progress
from .workers import BenchmarkError

MAX_RATIO = 15  # ten, and noise
NOISE = 0.1  # seconds; a shorter time counts as this much in a ratio
LEAST_LIMIT = 4 << 20
UNCACHED = 100  # one file in this many is fetched by a case
SPARSE_SHARE = 50 * 10**6  # bytes of the sparse file for each revision, so 500 GB in all


class Cost(NamedTuple):
    seconds: float
    cpu: float


class Cases:
    def __init__(self, daemon: Mount, stack: ExitStack) -> None:
        self.daemon = daemon
        self.stack = stack  # closes after the daemon has stopped
        self.costs: dict[str, Cost] = {}

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        progress(f"  {name}")
        began, cpu = time.perf_counter(), cpu_seconds(self.daemon.pid)
        yield
        self.costs[name] = Cost(time.perf_counter() - began, cpu_seconds(self.daemon.pid) - cpu)

    def run(self, name: str, *command: object) -> None:
        with self.timing(name):
            subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)


Job = Callable[[Hub, Cases, int], None]


def measure_scale(scratch: str, revisions: int) -> list[Target]:
    jobs: list[tuple[str, Job, int]] = [
        ("files in a repo", _many_files, revisions * 10),
        ("cached revisions", _many_revisions, revisions),
        ("bytes in a sparse file", _sparse_file, revisions * SPARSE_SHARE),
    ]
    return [_compare(scratch, *job) for job in jobs]


def _compare(scratch: str, unit: str, job: Job, size: int) -> Target:
    sizes, costs, peaks = (size // 10, size), [], []
    for each in sizes:
        progress(f"scale, {each:,} {unit}")
        with ExitStack() as stack:
            root = tempfile.TemporaryDirectory(prefix="modelfs-bench-", dir=scratch)
            hub = stack.enter_context(Hub())
            daemon = Mount(Path(stack.enter_context(root)), hub.url, config='limit = "1TB"')
            cases = Cases(daemon, stack.enter_context(ExitStack()))
            stack.callback(daemon.stop)
            job(hub, cases, each)
            costs.append(cases.costs)
            peaks.append(daemon.peak_rss())
    small, large = costs
    ratios = {
        name: max(large[name].seconds, NOISE) / max(it.seconds, NOISE) for name, it in small.items()
    }
    rows = [
        (name, *(f"{it[name].seconds:.2f} ({it[name].cpu:.2f})" for it in costs), f"{ratio:.1f}x")
        for name, ratio in ratios.items()
    ]
    ratios[name := "peak memory, MB"] = peaks[1] / peaks[0]
    rows.append((name, *(f"{peak / 1e6:.0f}" for peak in peaks), f"{ratios[name]:.1f}x"))
    note = (
        f"Seconds, and the daemon's CPU seconds. In a ratio, less than {NOISE} counts as {NOISE}."
    )
    print_table(f"Scale: {unit}", note, ("", *(f"{each:,}" for each in sizes), "ratio"), rows)
    worst = max(ratios, key=ratios.__getitem__)
    measured = f"{ratios[worst]:.1f}x at most, for {worst}"
    return Target(
        f"ten times the {unit}", f"under {MAX_RATIO}x", measured, ratios[worst] < MAX_RATIO
    )


def _many_files(hub: Hub, cases: Cases, count: int) -> None:
    daemon = cases.daemon
    hub.page_size = count // 4  # the loopback Hub makes the whole tree for each page
    crowd.fill_cache(daemon.cache, 0)
    for data in crowd.small_files(count, flat=True).values():
        crowd.add_blob(daemon.cache, data)
    daemon.start()
    for layout in ("nested", "flat"):
        files = crowd.small_files(count, flat=layout == "flat")
        paths = list(files)
        files |= {path: path.encode() for path in paths[::UNCACHED]}
        hub.commit(repo := f"bench/{layout}", files)
        folder = daemon.model(repo)
        with cases.timing(f"{layout}: first lookup"):
            folder.stat()
        cases.run(f"{layout}: `find`", "find", folder)
        cases.run(f"{layout}: `ls -lR`", "ls", "-lR", folder)
        read = paths if layout == "flat" else paths[: count // 10]
        share = "every file" if layout == "flat" else "a tenth of the files"
        with cases.timing(f"{layout}: read {share}, 1 in {UNCACHED} cold"):
            for path in read:
                _expect((folder / path).read_bytes(), files[path])
        with cases.timing(f"{layout}: xattrs of every folder and 1 file in 10"):
            for path in {*map(os.path.dirname, paths), *paths[::10]}:
                os.getxattr(folder / path, "user.modelfs.cached")
        hub.commit(repo, files | {path: path.encode() for path in paths[1::UNCACHED]}, "next")
        daemon.model(repo, "next").stat()
        with cases.timing(f"{layout}: `prefetch`, 1 in {UNCACHED} cold"):
            daemon.cli("prefetch", f"{repo}@next")
    with cases.timing("`modelfs ls`"):
        daemon.cli("ls")
    with cases.timing("`modelfs rm`"):
        daemon.cli("rm", "bench/nested")
        daemon.cli("rm", "bench/flat")


def _many_revisions(hub: Hub, cases: Cases, count: int) -> None:
    daemon = cases.daemon
    crowd.fill_cache(daemon.cache, count)
    daemon.start()
    with cases.timing("read a file of each, which all share"):
        for number in range(count):
            file = daemon.model(crowd.repo_name(number)) / "vocab.json"
            _expect(file.read_bytes(), crowd.content(number, file.name))
    cases.run("`find models`", "find", daemon.path / "models")
    cases.run("`ls -l hub`", "ls", "-l", daemon.path / "hub")
    for command in ("ls", "status"):
        with cases.timing(f"`modelfs {command}`"):
            daemon.cli(command)
    limit = max(daemon.json("status")["used"] * 3 // 4, LEAST_LIMIT)
    with cases.timing("evict a quarter"):
        daemon.reload(f"limit = {limit}")
    files = {f"{number}.json": b"%05d" % number * 8000 for number in range(count // 20)}
    hub.commit("bench/new", files)
    daemon.model("bench/new").stat()
    with cases.timing("fetch 1 file for each 20, which evicts"):
        daemon.cli("prefetch", "bench/new")


def _sparse_file(hub: Hub, cases: Cases, size: int) -> None:
    daemon = cases.daemon
    cases.stack.enter_context(disk(daemon.cache, "tmpfs", 1 << 20))  # an open needs room for all
    daemon.start()
    marks = crowd.commit_sparse(hub, "bench/sparse", daemon.root / "model.bin", size)
    daemon.model("bench/sparse").stat()
    with (
        cases.timing("read at the start, the middle and the end"),
        open(daemon.model("bench/sparse") / "model.bin", "rb") as file,
    ):
        for at, mark in marks.items():
            _expect(os.pread(file.fileno(), len(mark), at), mark)


def _expect(found: bytes, wanted: bytes) -> None:
    if found != wanted:
        raise BenchmarkError(f"read {found[:40]!r} for {wanted[:40]!r}")
