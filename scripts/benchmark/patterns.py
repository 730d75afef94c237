"""The ways in which loaders read a model.

Each sums what it reads as 64-bit words. numpy does that without the GIL, at memory speed.
"""

import json
import mmap
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pattern = Literal["read", "mmap", "ranks"]
Words = NDArray[np.uint64]

PATTERNS: tuple[Pattern, ...] = ("read", "mmap", "ranks")
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
READ_SIZE = 1 << 20
THREADS = 8
RANKS = 4


class Timing(NamedTuple):
    """`start` and `end` are on the monotonic clock, which all processes share."""

    start: float
    end: float
    checksum: int = 0

    @property
    def seconds(self) -> float:
        return self.end - self.start


def ranks_of(pattern: Pattern) -> range:
    return range(RANKS if pattern == "ranks" else 1)


def load(folder: Path, pattern: Pattern, rank: int = 0, check: bool = True) -> Timing:
    """Time one process's part of a load, from the first path access to the last byte.

    With `check` off, the read pattern sums nothing, so that it times the copy alone.
    """
    start = time.monotonic()
    shards = _shards(folder)
    if pattern == "read":
        sums = [total for shard in shards for total in _read(shard, check)]
    else:
        tensors = {name: words for shard in shards for name, words in _map(shard).items()}
        ordered = [tensors[name] for name in sorted(tensors)]
        if pattern == "mmap":
            with ThreadPoolExecutor(THREADS) as pool:
                sums = list(pool.map(_sum, ordered))
        else:
            sums = [_sum(words.reshape(RANKS, -1)[rank]) for words in ordered]
    end = time.monotonic()
    return Timing(start, end, sum(place * total for place, total in enumerate(sums, 1)))


def read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """A safetensors file's tensors, and the offset of their data."""
    (length,) = struct.unpack("<Q", file.read(8))
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header, 8 + length


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return [folder / name for name in sorted(set(weight_map.values()))]


def _read(shard: Path, check: bool) -> list[int]:
    buffer = np.empty(READ_SIZE // 8, np.uint64)
    sums = []
    with shard.open("rb") as file:
        while size := file.readinto(buffer.data):
            if check:
                sums.append(_sum(buffer[: size // 8]))
    return sums


def _map(shard: Path) -> dict[str, Words]:
    with shard.open("rb") as file:
        header, base = read_header(file)
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    words = np.frombuffer(mapping, np.uint64, offset=base)
    spans = {name: tensor["data_offsets"] for name, tensor in header.items()}
    return {name: words[start // 8 : end // 8] for name, (start, end) in spans.items()}


def _sum(words: Words) -> int:
    return int(np.add.reduce(words))
