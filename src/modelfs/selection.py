"""Which of a revision's files a loader needs, judged by their names and sizes alone."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from modelfs.errors import NotFound
from modelfs.units import MIB

_SHARD = re.compile(r"(\d+)(?=(?:-of-|_of_|of)\d+)|(?<=consolidated[.-])(\d+)(?=[.-])")
_SHARD_MARK = re.compile(r"[-_.]?(?:part)?\d+(?:-of-|_of_|of)\d+|(?<=consolidated)[.-]\d+")
_INDEX_MARK = re.compile(r"\.index(?=(\.\w+)?\.json$)")

# A family is the formats that one runtime reads. Both are in order of preference.
_TORCH, _GGUF, _CHECKPOINT, _UNKNOWN = "torch", "gguf", "checkpoint", "unknown"
_FAMILIES = {
    _TORCH: ("safetensors", "bin", "pt", "pth", "ckpt"),
    _GGUF: ("gguf",),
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
    _CHECKPOINT: (),
    _UNKNOWN: (),
}
_FAMILY_OF = {suffix: family for family, suffixes in _FAMILIES.items() for suffix in suffixes}
_FORMAT_RANK = {suffix: rank for rank, suffix in enumerate(_FAMILY_OF)}
_FAMILY_FOLDER = re.compile(
    r"(?:^|/)(?:(?P<onnx>onnx)|(?P<openvino>openvino)|(?P<original>original)|(?P<metal>metal)"
    r"|(?P<coreml>coreml|[^/]*\.(?:mlpackage|mlmodelc))|(?P<tflite>tflite)"
    r"|(?P<checkpoint>checkpoint[-_]\d+|last-checkpoint|global_step\d+))/"
)

_NOT_FOR_LOADERS = re.compile(
    r"(^|/)(\.|(runs|wandb|logs|tensorboard)/|events\.out\.tfevents)"
    r"|(^|/)(optimizer|scheduler|scaler|rng_state|random_states|training_args)([-_.]?\d+)*"
    r"\.(pt|pth|bin|pkl|safetensors)$"
    r"|(^|/)(trainer_state|training_args|(all|train|eval|test)_results)\.json$"
    r"|_(optim|model)_states\.pt$|(^|/)(latest|zero_to_fp32\.py|trainer_log\.jsonl)$"
    r"|imatrix([-_]unsloth)?(\.dat|\.gguf_file)$|\.imatrix$|(^|[/.])imatrix[^/.]*\.gguf$"
    r"|\.(png|jpe?g|gif|webp|svg|bmp|mp4|mov|webm|mp3|wav|flac|ogg|pdf|ipynb|log)$"
)
_TEXT_SUFFIXES = frozenset({"json", "txt", "model", "tiktoken", "spm", "py", "yaml", "jinja"})
_LARGEST_UNKNOWN_SUPPORT_FILE = 32 * MIB

_PRECISION = r"b?fp?(?:16|32|8)"
_TORCH_VARIANT = re.compile(rf"\.(?:{_PRECISION}|non_ema|ema)(?=\.|$)")
_EXPORT_VARIANT = re.compile(
    rf"[-_.](?:{_PRECISION}|q?u?int[48]|q[48](?:f16)?|uint8f16|bnb4|quantized|o[1-4])([-_].*)?$"
)
_QUANTISATION = re.compile(
    rf"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|MXFP4(?:_MOE)?|{_PRECISION})(?![a-z0-9])",
    re.IGNORECASE,
)
# The names that loaders look for, and the names under which the same weights are repeated.
_MAIN_STEMS = frozenset({"model", "pytorch_model", "diffusion_pytorch_model"})
_COPY_STEMS = frozenset({"consolidated", "open_clip_model", "open_clip_pytorch_model"})
# Weights under this share of a model's size are an extra part of it, such as a head or a voice.
_PART_SHARE = 0.25


@dataclass(frozen=True)
class Quantisation:
    name: str
    size: int
    include: list[str]  # patterns that choose it


@dataclass(frozen=True)
class Selection:
    files: list[str]
    quantisations: list[Quantisation]  # if there are any, `files` is empty: ask which one


@dataclass(frozen=True)
class _File:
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


def choose(
    sizes: Mapping[str, int], include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> Selection:
    """What `include` matches, else what a loader needs, less what `exclude` matches."""

    def wanted(path: str) -> bool:
        return not any(_matches(path, pattern) for pattern in exclude)

    selection = Selection(_included(sizes, include), []) if include else _needed(sizes, wanted)
    files = sorted(filter(wanted, selection.files))
    if selection.files and not files:
        raise NotFound("--exclude leaves no file to fetch")
    return Selection(files, selection.quantisations)


def format_of(path: str) -> str | None:
    """The suffix, if it is that of weights."""
    suffix = path.rpartition(".")[2].lower()
    return suffix if suffix in _FAMILY_OF else None


def siblings(path: str, paths: Iterable[str]) -> list[str]:
    """The other shards of the set that `path` is in, from the next one on and round again."""
    if not (shard := split_shard(path)):
        return []
    before, number, after = shard
    others = []
    for other in paths:
        if other != path and other.startswith(before) and other.endswith(after):
            digits = other[len(before) : len(other) - len(after)]
            if digits.isdecimal():
                others.append((int(digits) < number, int(digits), other))
    return [other for _, _, other in sorted(others)]


def split_shard(path: str) -> tuple[str, int, str] | None:
    match = _SHARD.search(path, path.rfind("/") + 1)
    return (path[: match.start()], int(match[0]), path[match.end() :]) if match else None


def _matches(path: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./").strip("/")
    return (
        path == pattern
        or path.startswith(f"{pattern}/")
        or fnmatchcase(path, pattern)
        or fnmatchcase(path, f"{pattern}/*")
    )


def _included(sizes: Mapping[str, int], patterns: Sequence[str]) -> list[str]:
    found: set[str] = set()
    for pattern in patterns:
        if not (matched := [path for path in sizes if _matches(path, pattern)]):
            raise NotFound(
                f"no file matches --include {pattern!r}",
                "`--include '*' --dry-run` lists every file",
            )
        found.update(matched)
    return list(found)


def _needed(sizes: Mapping[str, int], wanted: Callable[[str], bool]) -> Selection:
    by_family: dict[str | None, list[_File]] = defaultdict(list)
    for path, size in sizes.items():
        if not _NOT_FOR_LOADERS.search(path.lower()):
            file = _classify(path, size)
            by_family[file.family].append(file)
    family = _main_family(by_family)

    files = by_family[None] + _one_copy(_without_single_file_copies(by_family[_TORCH], sizes))
    if family == _GGUF:
        options = _quantisations([file for file in by_family[_GGUF] if wanted(file.path)])
        if len(options) > 1:
            return Selection([], [option for option, _ in options])
        files += [file for _, members in options for file in members]
    elif family == _CHECKPOINT:
        files += _one_copy(_last_checkpoint(by_family[family]))
    elif family != _TORCH:
        files += _one_copy(by_family[family])
    return Selection([file.path for file in files], [])


def _classify(path: str, size: int) -> _File:
    name = path.rpartition("/")[2].lower()
    in_folder = _FAMILY_FOLDER.search(path.lower())
    family = in_folder.lastgroup if in_folder else None
    if name.startswith("openvino_"):
        family = "openvino"

    name, is_index = _INDEX_MARK.subn("", name)
    name = _SHARD_MARK.sub("", name.removesuffix(".json") if is_index else name)
    name = re.sub(r"\.onnx[._]data(_\d+)?$", ".onnx", name)
    variant = "".join(_TORCH_VARIANT.findall(name))
    stem, _, suffix = _TORCH_VARIANT.sub("", name).rpartition(".")
    stem = stem.removesuffix(f".{suffix}")

    if suffix not in _FAMILY_OF and (family, suffix) != ("openvino", "xml"):
        if size <= _LARGEST_UNKNOWN_SUPPORT_FILE or suffix in _TEXT_SUFFIXES:
            return _File(path, size, family, None)
        return _File(path, size, family or _UNKNOWN, suffix, name)
    family = _GGUF if suffix == "gguf" else family or _FAMILY_OF[suffix]
    if family in ("onnx", "openvino", "tflite") and (mark := _EXPORT_VARIANT.search(stem)):
        stem, variant = stem[: mark.start()], mark[0]
    if family == "openvino":
        suffix = "bin"
    return _File(path, size, family, suffix, stem, variant, bool(is_index))


def _main_family(by_family: Mapping[str | None, list[_File]]) -> str:
    """The most preferred family that holds the model itself, rather than a small part of it."""
    largest = {}
    for family in _FAMILIES:
        sets: Counter[tuple[str, str]] = Counter()
        for file in by_family.get(family, ()):
            if file.is_weights:
                if family == _TORCH and file.stem in (*_MAIN_STEMS, "adapter_model"):
                    return family
                sets[file.folder, file.stem + file.variant] += file.size
        if sets:
            largest[family] = max(sets.values())
    whole = max(largest.values(), default=0) * _PART_SHARE
    return next((family for family, size in largest.items() if size >= whole), _TORCH)


def _without_single_file_copies(files: list[_File], paths: Iterable[str]) -> list[_File]:
    """A diffusers pipeline has its weights in subfolders. Those beside them are for other tools."""
    pipelines = {p.rpartition("/")[0] for p in paths if p.rpartition("/")[2] == "model_index.json"}
    pipelines &= {file.folder.rpartition("/")[0] for file in files if file.folder}
    return [file for file in files if file.folder not in pipelines]


def _last_checkpoint(files: list[_File]) -> list[_File]:
    def step(file: _File) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", file.folder)]

    last = max((file for file in files if file.is_weights), key=step)
    return [file for file in files if file.folder == last.folder]


def _one_copy(files: list[_File]) -> list[_File]:
    by_folder = defaultdict(list)
    for file in files:
        if file.format is not None:
            by_folder[file.folder].append(file)
    weights = [file for group in by_folder.values() for file in _one_copy_in_folder(group)]
    return weights + [file for file in files if file.format is None]


def _one_copy_in_folder(files: list[_File]) -> list[_File]:
    by_stem = defaultdict(list)
    for file in files:
        by_stem["model" if file.stem in _MAIN_STEMS else file.stem].append(file)
    best = {stem: chosen for stem, group in by_stem.items() if (chosen := _best_form(group))}
    if not (main := best.get("model")):
        return [file for group in best.values() for file in group]
    part_size = sum(file.size for file in main) * _PART_SHARE
    return [
        file
        for stem, group in best.items()
        if stem not in _COPY_STEMS
        and (
            stem == "adapter_model"
            or group[0].format == main[0].format
            or sum(member.size for member in group) < part_size
        )
        for file in group
    ]


def _best_form(files: list[_File]) -> list[_File]:
    """One format and variant of the same weights. Loaders read a variant only when told to."""

    def rank(file: _File) -> tuple[bool, int, str]:
        return bool(file.variant), _FORMAT_RANK.get(file.format or "", 0), file.variant

    best = min((rank(file) for file in files if file.is_weights), default=None)
    return [file for file in files if rank(file) == best]


def _quantisations(files: list[_File]) -> list[tuple[Quantisation, list[_File]]]:
    """Each GGUF model, smallest first, with the vision projector that all of them share."""
    sets = defaultdict(list)
    for file in files:
        if "mmproj" not in file.stem:
            shard = split_shard(file.path)
            pattern = f"{glob.escape(shard[0])}[0-9]*{glob.escape(shard[2])}" if shard else None
            sets[pattern or file.path].append(file)
    projectors = sorted(
        (file for file in files if "mmproj" in file.stem),
        key=lambda file: (not re.search(r"(?<!b)f16", file.path.lower()), file.size, file.path),
    )[:1]
    if not sets:
        return [(Quantisation(f.path, f.size, [f.path]), [f]) for f in projectors]

    labels = {key: _QUANTISATION.findall(members[0].path)[-1:] for key, members in sets.items()}
    uses = Counter(label for found in labels.values() for label in found)
    options = []
    for key, members in sets.items():
        unique = [label for label in labels[key] if uses[label] == 1]
        name = unique[0] if unique else _SHARD_MARK.sub("", members[0].path).removesuffix(".gguf")
        size = sum(file.size for file in members + projectors)
        include = [key, *(file.path for file in projectors)]
        options.append((Quantisation(name, size, include), members + projectors))
    return sorted(options, key=lambda option: (option[0].size, option[0].name))
