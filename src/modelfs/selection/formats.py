"""What a file is: which runtime reads it, and which weights it is a form of."""

import re
from dataclasses import dataclass
from functools import cached_property

from modelfs.selection.shards import SHARD_MARK
from modelfs.units import MIB

_INDEX_MARK = re.compile(r"\.index(?=(\.\w+)?\.json$)")

# A family is the formats that one runtime reads. Both are in order of preference.
TORCH, GGUF, CHECKPOINT, _UNKNOWN = "torch", "gguf", "checkpoint", "unknown"
FAMILIES = {
    TORCH: ("safetensors", "bin", "pt", "pth", "ckpt"),
    GGUF: ("gguf",),
    "nemo": ("nemo",),
    "onnx": ("onnx",),
    "tensorflow": ("h5", "keras", "pb"),
    "flax": ("msgpack",),
    "openvino": (),
    "coreml": ("mlmodel",),
    "tflite": ("tflite",),
    "rust": ("ot",),
    "original": (),
    "metal": (),
    CHECKPOINT: (),
    _UNKNOWN: (),
}
_FAMILY_OF = {suffix: family for family, suffixes in FAMILIES.items() for suffix in suffixes}
FORMAT_RANK = {suffix: rank for rank, suffix in enumerate(_FAMILY_OF)}
_FAMILY_FOLDER = re.compile(
    r"(?:^|/)(?:(?P<onnx>onnx)|(?P<openvino>openvino)|(?P<original>original)|(?P<metal>metal)"
    r"|(?P<coreml>coreml|[^/]*\.(?:mlpackage|mlmodelc))|(?P<tflite>tflite)"
    r"|(?P<checkpoint>checkpoint[-_]\d+|last-checkpoint|global_step\d+))/"
)

_TEXT_SUFFIXES = frozenset({"json", "txt", "model", "tiktoken", "spm", "py", "yaml", "jinja"})
_LARGEST_UNKNOWN_SUPPORT_FILE = 32 * MIB

PRECISION = r"b?fp?(?:16|32|8)"
_TORCH_VARIANT = re.compile(rf"\.(?:{PRECISION}|non_ema|ema)(?=\.|$)")
_EXPORT_VARIANT = re.compile(
    rf"[-_.](?:{PRECISION}|q?u?int[48]|q[48](?:f16)?|uint8f16|bnb4|quantized|o[1-4])([-_].*)?$"
)


@dataclass(frozen=True)
class File:
    path: str
    size: int
    family: str | None  # None for a file that every runtime may need
    format: str | None  # None unless this is weights or their index
    stem: str = ""  # shared by every shard, format and variant of the same weights
    variant: str = ""
    is_index: bool = False

    @cached_property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_weights(self) -> bool:
        return self.format is not None and not self.is_index


def format_of(path: str) -> str | None:
    """The suffix, if it is that of weights."""
    suffix = path.rpartition(".")[2].lower()
    return suffix if suffix in _FAMILY_OF else None


def classify(path: str, size: int) -> File:
    name = path.rpartition("/")[2].lower()
    in_folder = _FAMILY_FOLDER.search(path.lower())
    family = in_folder.lastgroup if in_folder else None
    if name.startswith("openvino_"):
        family = "openvino"

    name, is_index = _INDEX_MARK.subn("", name)
    name = SHARD_MARK.sub("", name.removesuffix(".json") if is_index else name)
    name = re.sub(r"\.onnx[._]data(_\d+)?$", ".onnx", name)
    variant = "".join(_TORCH_VARIANT.findall(name))
    stem, _, suffix = _TORCH_VARIANT.sub("", name).rpartition(".")
    stem = stem.removesuffix(f".{suffix}")

    if suffix not in _FAMILY_OF and (family, suffix) != ("openvino", "xml"):
        if size <= _LARGEST_UNKNOWN_SUPPORT_FILE or suffix in _TEXT_SUFFIXES:
            return File(path, size, family, None)
        return File(path, size, family or _UNKNOWN, suffix, name)
    family = GGUF if suffix == "gguf" else family or _FAMILY_OF[suffix]
    if family in ("onnx", "openvino", "tflite") and (mark := _EXPORT_VARIANT.search(stem)):
        stem, variant = stem[: mark.start()], mark[0]
    if family == "openvino":
        suffix = "bin"
    return File(path, size, family, suffix, stem, variant, bool(is_index))
