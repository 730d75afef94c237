"""How soon commands and API calls answer, with few models cached and with many."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import modelfs
from tests.support.hub import Hub
from tests.support.mount import Mount

from .engines import recipe
from .report import Target, print_table, progress

MAX_SECONDS = 0.15
FEW = 10
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
PEER_TURNS = 3

MODELFS = (sys.executable, "-m", "modelfs")
SCAN = "from huggingface_hub import scan_cache_dir; print(len(scan_cache_dir({!r}).repos))"
WITH_TARGET = ("status", "ls")


def measure_commands(scratch: str, most: int, turns: int) -> list[Target]:
    counts = sorted({min(FEW, most), most})
    columns: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory(prefix="modelfs-bench-", dir=scratch) as folder, Hub() as hub:
        root = Path(folder)
        daemon = Mount(root, hub.url, config=recipe("copy", ["cp", "-r", "{model}", "{out}"]))
        # An installed package has its bytecode.
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(root / "bytecode")}
        env = daemon.environment() | {"MODELFS_MOUNT": str(daemon.path)} | bytecode
        with daemon, mock.patch.dict(os.environ, MODELFS_MOUNT=str(daemon.path)):
            for before, count in zip([0, *counts], counts, strict=False):
                progress(f"commands, {count} models")
                with ThreadPoolExecutor(8) as pool:
                    list(pool.map(partial(_add, hub, root / "peer"), range(before, count)))
                columns.append(_measure(env, root / "peer", turns))
    rows = [(case, *(f"{1000 * each[case]:.1f}" for each in columns)) for case in columns[0]]
    note = (
        f"Milliseconds, median of {turns}. Commands and `python` include the start of the process. "
        f"Each model has {len(FILES)} small files. The peer, run {PEER_TURNS} times, is "
        "huggingface_hub listing its own cache of the same models."
    )
    print_table("Commands and API calls", note, ("", *(f"{n} models" for n in counts)), rows)
    goal = f"under {1000 * MAX_SECONDS:.0f} ms"
    seconds = {name: columns[-1][f"`modelfs {name}`"] for name in WITH_TARGET}
    return [
        Target(f"`{name}`, {most} models", goal, f"{1000 * took:.0f} ms", took < MAX_SECONDS)
        for name, took in seconds.items()
    ]


def _repo(number: int) -> str:
    return f"owner-{number % 50}/model-{number}"


def _add(hub: Hub, peer: Path, number: int) -> None:
    files = {name: f"{name} of {number}".encode() for name in FILES}
    commit = hub.commit(repo := _repo(number), files)
    modelfs.prefetch(repo)
    folder = peer / f"models--{repo.replace('/', '--')}"
    for name in ("blobs", "refs", f"snapshots/{commit}"):
        (folder / name).mkdir(parents=True)
    (folder / "refs/main").write_text(commit)
    for name, content in files.items():
        (folder / "blobs" / name).write_bytes(content)
        (folder / "snapshots" / commit / name).symlink_to(f"../../blobs/{name}")


def _measure(env: Mapping[str, str], peer: Path, turns: int) -> dict[str, float]:
    def run(*command: str) -> Callable[[], object]:
        return partial(subprocess.run, command, env=env, stdout=subprocess.DEVNULL, check=True)

    repo = _repo(0)
    cases = {
        "`python -c pass`": run(sys.executable, "-c", "pass"),
        '`python -c "import modelfs"`': run(sys.executable, "-c", "import modelfs"),
        **{f"`modelfs {name}`": run(*MODELFS, name) for name in WITH_TARGET},
        "`modelfs.path()`": partial(modelfs.path, repo),
        "`modelfs.prefetch()`, cached": partial(modelfs.prefetch, repo),
        "`modelfs.pin()`, cached": partial(modelfs.pin, repo),
        "`modelfs.engine()`, known": partial(modelfs.engine, "copy", repo),
    }
    found = {name: _median(case, turns) for name, case in cases.items()}
    scan = run(sys.executable, "-c", SCAN.format(str(peer)))
    return found | {"peer: `scan_cache_dir`": _median(scan, PEER_TURNS)}


def _median(case: Callable[[], object], turns: int) -> float:
    case()
    seconds = []
    for _ in range(turns):
        start = time.perf_counter()
        case()
        seconds.append(time.perf_counter() - start)
    return median(seconds)
