"""Eight hosts that start together on one model and one engine. The tier is a real MinIO."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import minio
from tests.support.recipes import builds

from .contenders import MODELFS, Arena, Running
from .engines import FIRST_FILE, recipe
from .models import Model, write_model
from .report import Target, print_table, progress
from .workers import Readers, Worker, start_worker

HOSTS = 8
MAX_FROM_HUB = 1.1
PEER = "hf_transfer"
# Every host keeps a copy on this one disk, so these are parts of the given size, with their shards.
SHAPES = ((2, 4), (16, 1))
_RECIPE = recipe("copy", ["cp", f"{{model}}/{FIRST_FILE}", "{out}"])


def measure_fleet(arena: Arena, size: int, names: Sequence[str]) -> list[Target]:
    if not minio.program():
        print("MinIO is not installed, so the fleet is not measured; scripts/test installs it.\n")
        return []
    rows, targets = [], []
    with ExitStack() as stack:
        workers = [stack.enter_context(start_worker("safetensors")) for _ in range(HOSTS)]
        for part, shards in SHAPES:
            model = write_model(arena.scratch / f"fleet-{part}", size // part, shards)
            arena.origin.publish(model.repo, model.folder)
            with _tier(arena) as config:
                sent, built, row = _run(arena, model, workers, MODELFS, config + _RECIPE)
            rows.append((model.title, "modelfs with a tier", *row))
            goal = f"{MAX_FROM_HUB}x the model from the Hub, and one build"
            met = sent <= MAX_FROM_HUB and built == 1
            targets.append(
                Target(f"{HOSTS} hosts, {model.title}", goal, f"{sent:.2f}x, {built}", met)
            )
            rows.append((model.title, "modelfs", *_run(arena, model, workers, MODELFS, _RECIPE)[2]))
            if PEER in names:
                rows.append((model.title, PEER, *_run(arena, model, workers, PEER, None)[2]))
            shutil.rmtree(model.folder)
    note = (
        "Each host loads the model by mmap over the shaped link, which all share, and then reads "
        "an engine that `cp` builds. One run. The hosts and MinIO share this machine's cores."
    )
    head = ("model", "", "bytes from the Hub", "builds", "seconds until the last is done")
    print_table(f"{HOSTS} hosts that start together", note, head, rows)
    return targets


@contextmanager
def _tier(arena: Arena) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=arena.scratch) as root, minio.Minio(Path(root)) as server:
        server.api.create_bucket(Bucket="fleet")
        yield (
            f'[stores.s3]\nendpoint = "{server.url}"\naccess_key = "{minio.ACCESS_KEY}"\n'
            f'secret_key = "{minio.SECRET_KEY}"\n[shared]\nurl = "s3://fleet"\npublish = true\n'
        )


def _run(
    arena: Arena, model: Model, workers: list[Worker], name: str, config: str | None
) -> tuple[float, int, tuple[str, ...]]:
    def job(host: Running, worker: Worker) -> None:
        if host.download:
            host.download()
        Readers([worker]).load(model, host.folder, "mmap")
        if host.daemon:
            engine = host.daemon.path / "engines/by-name/copy" / model.repo / "main"
            worker.run("first_byte", engine / FIRST_FILE)

    progress(f"fleet, {model.title}, {name}")
    with ThreadPoolExecutor(HOSTS) as pool, ExitStack() as stack:
        hosts = [stack.enter_context(arena.start(name, model, config)) for _ in workers]
        arena.origin.begin("shaped")
        began = time.monotonic()
        list(pool.map(job, hosts, workers))
        seconds = time.monotonic() - began
        sent = arena.origin.traffic(0.3).sent / model.size
        built = sum(builds(host.daemon) for host in hosts if host.daemon)
    return sent, built, (f"{sent:.2f}x", str(built or "-"), f"{seconds:.1f}")
