"""What a worker process can be asked to do: one JSON line in, one `Timing` out.

The arguments name modules to import before the worker says that it is ready.
"""

import importlib
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import named_jobs, patterns
from .patterns import Pattern, Timing


def load(folder: str, pattern: Pattern, rank: int, check: bool) -> Timing:
    return patterns.load(Path(folder), pattern, rank, check)


def header(path: str, method: str) -> Timing:
    """The checksum is the number of tensors."""
    import safetensors

    start = time.monotonic()
    if method == "read":
        with open(path, "rb") as file:
            names = list(patterns.read_header(file)[0])
    else:
        with safetensors.safe_open(path, "numpy") as tensors:
            names = tensors.keys()
    return Timing(start, time.monotonic(), len(names))


def repeat(call: Callable[[str], object], path: str, count: int) -> Timing:
    start = time.monotonic()
    for _ in range(count):
        call(path)
    return Timing(start, time.monotonic())


def open_and_close(path: str) -> None:
    """Unlike a read of a cached file, each open is the daemon's work."""
    os.close(os.open(path, os.O_RDONLY))


def read_each(folder: str) -> Timing:
    """Every file in the order of their names. The checksum is a CRC of them all."""
    start, checksum = time.monotonic(), 0
    for name in sorted(os.listdir(folder)):
        if not name.startswith("."):
            checksum = zlib.crc32(Path(folder, name).read_bytes(), checksum)
    return Timing(start, time.monotonic(), checksum)


def read_through(path: str) -> Timing:
    start, buffer = time.monotonic(), bytearray(patterns.READ_SIZE)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return Timing(start, time.monotonic())


def first_byte(path: str) -> Timing:
    start = time.monotonic()
    with open(path, "rb", buffering=0) as file:
        size = len(file.read(1))
    return Timing(start, time.monotonic(), size)


def snapshot_download(repo: str, folder: str) -> Timing:
    import huggingface_hub

    start = time.monotonic()
    huggingface_hub.snapshot_download(repo, local_dir=folder)
    return Timing(start, time.monotonic())


def hf_transfer(repo: str, folder: str) -> Timing:
    """One file after another in 10 MiB ranges, as huggingface_hub 0.x drove it."""
    import hf_transfer  # type: ignore[import-untyped]
    import huggingface_hub as hub

    start = time.monotonic()
    commit = hub.model_info(repo).sha
    Path(folder).mkdir()
    for name in hub.list_repo_files(repo, revision=commit):
        if name.endswith(".safetensors"):
            url = hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=commit)).location
            hf_transfer.download(url, f"{folder}/{name}", max_files=64, chunk_size=10 << 20)
        else:
            hub.hf_hub_download(repo, name, revision=commit, local_dir=folder)
    return Timing(start, time.monotonic())


JOBS: dict[str, Callable[..., Timing]] = {
    "load": load,
    "header": header,
    "reopen": partial(repeat, open_and_close),
    "restat": partial(repeat, os.stat),
    "relist": partial(repeat, os.listdir),
    "read_each": read_each,
    "read_through": read_through,
    "first_byte": first_byte,
    "snapshot_download": snapshot_download,
    "hf_transfer": hf_transfer,
    "write_llama": named_jobs.write_llama,
    "fill_cache": named_jobs.fill_cache,
    "from_pretrained": named_jobs.from_pretrained,
}


def main() -> None:
    for module in sys.argv[1:]:
        importlib.import_module(module)
    print("ready", flush=True)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(JOBS[name](*arguments)), flush=True)


if __name__ == "__main__":
    main()
