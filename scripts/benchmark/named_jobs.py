"""A worker's jobs for loads by name."""

import gc
import time

from .patterns import Timing

WIDTH = 1024
MATRIX_BYTES = 4 * WIDTH**2
LAYER_BYTES = 7 * MATRIX_BYTES


def write_llama(folder: str, size: int, shards: int) -> Timing:
    import torch
    from transformers import LlamaConfig, LlamaModel

    start = time.monotonic()
    layers = max(1, size // LAYER_BYTES)
    config = LlamaConfig(
        vocab_size=256, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=layers
    )
    with torch.device("meta"):  # the usual initialisation takes several times as long
        model = LlamaModel(config)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.uniform_()
    model.save_pretrained(folder, max_shard_size=size // shards + MATRIX_BYTES)
    return Timing(start, time.monotonic())


def fill_cache(repo: str, cache: str) -> Timing:
    from huggingface_hub import snapshot_download

    start = time.monotonic()
    snapshot_download(repo, cache_dir=cache)
    return Timing(start, time.monotonic())


def from_pretrained(name: str, device: str | None, cache: str | None = None) -> Timing:
    """`name` is a repo in the cache, or a folder. The sum waits for a GPU's copies."""
    import torch
    from transformers import AutoModel

    gc.collect()
    start = time.monotonic()
    model = AutoModel.from_pretrained(
        name, cache_dir=cache, local_files_only=True, device_map=device
    )
    total = sum(int(tensor.view(torch.int64).sum()) for tensor in model.state_dict().values())
    return Timing(start, time.monotonic(), total)
