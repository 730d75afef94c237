"""A copy of a model's folder, with safetensors in place of its pickled weights."""

import json
import pickle
import re
import shutil
import sys
import zipfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from .common import Options, from_extra

Tensors = dict[str, Any]

_FIRST_SAFE_TORCH = (2, 6)  # before it, a pickle can run code despite weights_only
_SHARD = re.compile(r"-(\d+)-of-(\d+)")


def versions(_: Options) -> list[str]:
    found = from_extra("safetensors", "torch", "safetensors", "transformers")
    if tuple(map(int, re.findall(r"\d+", found[0])[:2])) < _FIRST_SAFE_TORCH:
        sys.exit(f"{found[0]} cannot load pickles safely; install torch 2.6 or newer")
    return found


def build(options: Options) -> None:
    model, out = Path(options["model"]), Path(options["out"])
    files = [path.relative_to(model) for path in sorted(model.rglob("*")) if path.is_file()]
    pickles = [file for file in files if re.search(options["pickles"], file.name)]
    sets = defaultdict(list)
    for file in pickles:
        sets[file.with_name(_SHARD.sub("", file.name))].append(file)
    old_indexes = {_index_of(whole) for whole in sets}

    for file in files:
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        if file not in pickles and file not in old_indexes:
            shutil.copyfile(model / file, out / file)
    for whole, shards in sets.items():
        _convert_set(model, out, whole, shards)


def _convert_set(model: Path, out: Path, whole: Path, shards: list[Path]) -> None:
    if whole in shards:
        _convert(model / whole, out / _renamed(whole))
        return
    totals = Counter(int(_SHARD.findall(shard.name)[0][1]) for shard in shards)
    if totals != {len(shards): len(shards)}:
        sys.exit(f"the shards of {whole} are not one complete set")
    weight_map, total_size = {}, 0
    for shard in shards:
        sizes = _convert(model / shard, out / _renamed(shard))
        weight_map.update(dict.fromkeys(sizes, _renamed(shard).name))
        total_size += sum(sizes.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (out / _index_of(_renamed(whole))).write_text(json.dumps(index, indent=2, sort_keys=True))


def _renamed(file: Path) -> Path:
    name = re.sub(r"^(open_clip_)?pytorch_model", r"\1model", file.name)
    return file.with_name(name).with_suffix(".safetensors")


def _index_of(whole: Path) -> Path:
    """A variant moves: the index of model.fp16.bin is model.bin.index.fp16.json."""
    stem, *variant, suffix = whole.name.split(".")
    return whole.with_name(".".join([stem, suffix, "index", *variant, "json"]))


def _convert(source: Path, target: Path) -> dict[str, int]:
    """Returns the size of each tensor that was written."""
    from safetensors.torch import save_file

    tensors = _unshared(_load(source), source.parent)
    save_file(tensors, target, metadata={"format": "pt"})
    print(f"{source.name}: wrote {len(tensors)} tensors to {target.name}", flush=True)
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _load(file: Path) -> Tensors:
    import torch

    try:
        loaded = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            sys.exit(
                f"{file.name} is not in the format of PyTorch 1.6 and later, the only one that"
                " this torch loads safely; if you trust the model, build with torch before 2.16"
            )
        named = re.search(r"GLOBAL (\S+)", str(error))
        content = f"it calls {named[1]}" if named else "it is not a plain pickle of tensors"
        sys.exit(f"{file.name} cannot be loaded with weights_only: {content}")
    except (RuntimeError, EOFError) as error:
        sys.exit(f"{file.name} is not a PyTorch checkpoint: {error}")
    if isinstance(loaded, dict):
        loaded = loaded.get("state_dict", loaded)
    if not loaded or not isinstance(loaded, dict):
        sys.exit(f"{file.name} holds no dictionary of tensors")
    for name, value in loaded.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            sys.exit(f"{file.name} holds {name!r}, which is not a named tensor")
    return loaded


def _unshared(tensors: Tensors, folder: Path) -> Tensors:
    """Safetensors cannot share memory: drop a name that the loader ties again, and copy others."""
    uses = Counter(_storage(tensor) for tensor in tensors.values())
    if len(uses) < len(tensors):
        for target, source in _ties(folder).items():
            if {target, source} <= tensors.keys() and tensors[target].is_set_to(tensors[source]):
                uses[_storage(tensors.pop(target))] -= 1
    return {
        name: tensor.detach().contiguous().clone() if _is_view(tensor, uses) else tensor.detach()
        for name, tensor in tensors.items()
    }


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _is_view(tensor: Any, uses: Counter[int]) -> bool:
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return uses[_storage(tensor)] > 1 or not whole


@cache
def _ties(folder: Path) -> dict[str, str]:
    """The weights that transformers fills from others when it loads this folder."""
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "auto_map", None):
            raise ValueError("the model has its own code")
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])(config)
        return dict(model.all_tied_weights_keys)
    except Exception as error:
        print(f"keeping a copy of each shared tensor, as the ties are unknown: {error}")
        return {}
