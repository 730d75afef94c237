"""Models with random weights, in the real safetensors format."""

import itertools
import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .patterns import INDEX, PATTERNS, SINGLE, Pattern, load, ranks_of

# A decoder layer's tensors in file order, with their sizes in hidden x hidden matrices.
# Norms are vectors.
LAYER = {
    "self_attn.q_proj": 1.0,
    "self_attn.k_proj": 0.25,
    "self_attn.v_proj": 0.25,
    "self_attn.o_proj": 1.0,
    "mlp.gate_proj": 3.5,
    "mlp.up_proj": 3.5,
    "mlp.down_proj": 3.5,
    "input_layernorm": 0.0,
    "post_attention_layernorm": 0.0,
}
HIDDEN = 1024
ROW_BYTES = HIDDEN * 2
EMBEDDING_ROWS = 32_000
PIECE = 2 << 20


@dataclass(frozen=True)
class Model:
    """`checksums` are what each pattern gives on the source files."""

    repo: str
    folder: Path
    shards: list[Path]
    checksums: dict[Pattern, int]

    @property
    def size(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards)

    @property
    def files_read(self) -> int:
        return len(self.shards) + (self.folder / INDEX).exists()

    @property
    def title(self) -> str:
        parts = f"{len(self.shards)} shards" if len(self.shards) > 1 else "one file"
        return f"{self.size / 2**20:.0f} MiB in {parts}"


class _Noise:
    """Random bytes at the speed of memory: one random piece, under a new random mask each time."""

    def __init__(self) -> None:
        self._random = np.random.PCG64(0)
        self._words = self._random.random_raw(PIECE // 8)

    def pieces(self, size: int) -> Iterator[memoryview]:
        """Each is valid until the next."""
        for start in range(0, size, PIECE):
            self._words ^= np.uint64(self._random.random_raw())
            yield self._words[: (size - start) // 8].data


def write_model(folder: Path, size: int, count: int) -> Model:
    """Write about `size` bytes of weights in `count` equal shards."""
    folder.mkdir(parents=True)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    shards = [folder / name for name in (names if count > 1 else [SINGLE])]
    noise = _Noise()
    tensors = _tensors()
    weight_map: dict[str, str] = {}
    for shard in shards:
        rows = _take(tensors, max(1, size // count // ROW_BYTES))
        _write_shard(shard, rows, noise)
        weight_map |= dict.fromkeys(rows, shard.name)
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
    (folder / "config.json").write_text(json.dumps({"hidden_size": HIDDEN}))
    checksums = {
        pattern: sum(load(folder, pattern, rank).checksum for rank in ranks_of(pattern))
        for pattern in PATTERNS
    }
    return Model(f"bench/{folder.name}", folder, shards, checksums)


def _tensors() -> Iterator[tuple[str, int]]:
    """Names and row counts, in file order."""
    yield "model.embed_tokens.weight", EMBEDDING_ROWS
    for layer in itertools.count():
        for name, matrices in LAYER.items():
            yield f"model.layers.{layer}.{name}.weight", max(1, int(matrices * HIDDEN))


def _take(tensors: Iterator[tuple[str, int]], room: int) -> dict[str, int]:
    """The next tensors, the last one cut short, that fill `room` rows."""
    taken = {}
    while room:
        name, rows = next(tensors)
        taken[name] = min(rows, room)
        room -= taken[name]
    return taken


def _write_shard(path: Path, tensors: dict[str, int], noise: _Noise) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, rows in tensors.items():
        end = offset + rows * ROW_BYTES
        header[name] = {"dtype": "F16", "shape": [rows, HIDDEN], "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for rows in tensors.values():
            file.writelines(noise.pieces(rows * ROW_BYTES))
