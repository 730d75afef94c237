"""Loads from a real S3 server, MinIO on loopback, beside `rclone mount`."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median

from tests.support import minio
from tests.support.mount import Mount

from .contenders import MODELFS, RCLONES, Arena, rclone_mount
from .models import Model
from .report import Target, gb_a_second, print_table, progress, spread

MIN_LEAD = 2
BUCKET = "bench"
WARM_TURNS = 5
# Each spares rclone a request for every file.
_S3_FLAGS = "--s3-no-head-object --use-server-modtime --vfs-fast-fingerprint --no-checksum"
_RCLONES = RCLONES | {
    "rclone-4-streams": "--vfs-cache-mode full --vfs-read-chunk-streams 4 --vfs-read-chunk-size 16M"
    " --vfs-read-ahead 1G --buffer-size 64M --max-read-ahead 1M",
}


def measure_stores(arena: Arena, model: Model, names: Sequence[str], repeats: int) -> list[Target]:
    if not minio.program():
        print("MinIO is not installed, so stores are not measured; scripts/test installs it.\n")
        return []
    contenders = [MODELFS, *(_RCLONES if RCLONES.keys() & set(names) else ())]
    cold: dict[str, list[float]] = defaultdict(list)
    warm: dict[str, list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(dir=arena.scratch) as data,
        minio.Minio(Path(data)) as server,
    ):
        server.api.create_bucket(Bucket=BUCKET)
        for file in model.folder.iterdir():
            with file.open("rb") as body:
                server.api.put_object(Bucket=BUCKET, Key=f"model/{file.name}", Body=body)
        for _, name in product(range(repeats), contenders):
            if not arena.has_time(name, cold[name]):
                continue
            os.sync()
            with _mounted(arena, name, server.url) as folder:
                cold[name].append(_seconds(arena, model, folder))
                progress(f"stores, {model.title}, {name}: {cold[name][-1]:.2f} s")
                os.sync()
                warm[name] += [_seconds(arena, model, folder) for _ in range(WARM_TURNS)]
    rows = [
        (
            name,
            str(len(times)),
            spread(times),
            gb_a_second(model.size, median(times)),
            gb_a_second(model.size, median(warm[name])),
        )
        for name, times in cold.items()
    ]
    note = "By mmap, from MinIO on loopback. Seconds are the median, with the range."
    head = "", "runs", "cold seconds", "cold GB/s", "warm GB/s"
    print_table(f"S3, {model.title}", note, head, rows)
    if not contenders[1:]:
        return []
    best = min(contenders[1:], key=lambda name: median(cold[name]))
    lead = median(cold[best]) / median(cold[MODELFS])
    goal = f"at least {MIN_LEAD}x the fastest rclone"
    return [Target(f"cold from S3, {model.title}", goal, f"{lead:.2f}x {best}", lead >= MIN_LEAD)]


def _seconds(arena: Arena, model: Model, folder: Path) -> float:
    return arena.readers.load(model, folder, "mmap").seconds


@contextmanager
def _mounted(arena: Arena, name: str, url: str) -> Iterator[Path]:
    """The model's folder, in a new mount with an empty cache."""
    with tempfile.TemporaryDirectory(dir=arena.scratch) as root:
        if name == MODELFS:
            env = {
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": minio.ACCESS_KEY,
                "AWS_SECRET_ACCESS_KEY": minio.SECRET_KEY,
            }
            with Mount(Path(root), arena.origin.url(), env=env) as mount:
                os.listdir(mount.path / "stores/s3")  # loads the client, as rclone has by now
                yield mount.path / "stores/s3" / BUCKET / "model"
        else:
            assert arena.rclone
            words = [f":s3:{BUCKET}", *_RCLONES[name].split(), *_S3_FLAGS.split()]
            words += ["--s3-provider", "Minio", "--s3-endpoint", url]
            words += ["--s3-access-key-id", minio.ACCESS_KEY]
            words += ["--s3-secret-access-key", minio.SECRET_KEY]
            with rclone_mount(arena.rclone, words, url, Path(root)) as running:
                yield running.folder / "model"
