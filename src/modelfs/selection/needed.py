"""What a loader needs: the support files, and one copy of the weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from modelfs.selection.formats import CHECKPOINT, FAMILIES, FORMAT_RANK, GGUF, TORCH, File, classify
from modelfs.selection.gguf import Quantisation, quantisations

_NOT_FOR_LOADERS = re.compile(
    r"(^|/)(\.|(runs|wandb|logs|tensorboard)/|events\.out\.tfevents)"
    r"|(^|/)(optimizer|scheduler|scaler|rng_state|random_states|training_args)([-_.]?\d+)*"
    r"\.(pt|pth|bin|pkl|safetensors)$"
    r"|(^|/)(trainer_state|training_args|(all|train|eval|test)_results)\.json$"
    r"|_(optim|model)_states\.pt$|(^|/)(latest|zero_to_fp32\.py|trainer_log\.jsonl)$"
    r"|imatrix([-_]unsloth)?(\.dat|\.gguf_file)$|\.imatrix$|(^|[/.])imatrix[^/.]*\.gguf$"
    r"|\.(png|jpe?g|gif|webp|svg|bmp|mp4|mov|webm|mp3|wav|flac|ogg|pdf|ipynb|log)$"
)
# The names that loaders look for, and the names under which the same weights are repeated.
_MAIN_STEMS = frozenset({"model", "pytorch_model", "diffusion_pytorch_model"})
_COPY_STEMS = frozenset({"consolidated", "open_clip_model", "open_clip_pytorch_model"})
# Weights under this share of a model's size are an extra part of it, such as a head or a voice.
_PART_SHARE = 0.25


@dataclass(frozen=True)
class Selection:
    files: list[str]
    quantisations: list[Quantisation]  # if there are any, `files` is empty: ask which one


def needed(sizes: Mapping[str, int], wanted: Callable[[str], bool]) -> Selection:
    by_family: dict[str | None, list[File]] = defaultdict(list)
    for path, size in sizes.items():
        if not _NOT_FOR_LOADERS.search(path.lower()):
            file = classify(path, size)
            by_family[file.family].append(file)
    family = _main_family(by_family)

    files = by_family[None] + _one_copy(_without_single_file_copies(by_family[TORCH], sizes))
    if family == GGUF:
        options = quantisations([file for file in by_family[GGUF] if wanted(file.path)])
        if len(options) > 1:
            return Selection([], [option for option, _ in options])
        files += [file for _, members in options for file in members]
    elif family == CHECKPOINT:
        files += _one_copy(_last_checkpoint(by_family[family]))
    elif family != TORCH:
        files += _one_copy(by_family[family])
    return Selection([file.path for file in files], [])


def _main_family(by_family: Mapping[str | None, list[File]]) -> str:
    """The most preferred family that holds the model itself, rather than a small part of it."""
    largest = {}
    for family in FAMILIES:
        sets: Counter[tuple[str, str]] = Counter()
        for file in by_family.get(family, ()):
            if file.is_weights:
                if family == TORCH and file.stem in (*_MAIN_STEMS, "adapter_model"):
                    return family
                sets[file.folder, file.stem + file.variant] += file.size
        if sets:
            largest[family] = max(sets.values())
    whole = max(largest.values(), default=0) * _PART_SHARE
    return next((family for family, size in largest.items() if size >= whole), TORCH)


def _without_single_file_copies(files: list[File], paths: Iterable[str]) -> list[File]:
    """A diffusers pipeline has its weights in subfolders. Those beside them are for other tools."""
    pipelines = {p.rpartition("/")[0] for p in paths if p.rpartition("/")[2] == "model_index.json"}
    pipelines &= {file.folder.rpartition("/")[0] for file in files if file.folder}
    return [file for file in files if file.folder not in pipelines]


def _last_checkpoint(files: list[File]) -> list[File]:
    def step(file: File) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", file.folder)]

    last = max((file for file in files if file.is_weights), key=step)
    return [file for file in files if file.folder == last.folder]


def _one_copy(files: list[File]) -> list[File]:
    by_folder = defaultdict(list)
    for file in files:
        if file.format is not None:
            by_folder[file.folder].append(file)
    weights = [file for group in by_folder.values() for file in _one_copy_in_folder(group)]
    return weights + [file for file in files if file.format is None]


def _one_copy_in_folder(files: list[File]) -> list[File]:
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


def _best_form(files: list[File]) -> list[File]:
    """One format and variant of the same weights. Loaders read a variant only when told to."""

    def rank(file: File) -> tuple[bool, int, str]:
        return bool(file.variant), FORMAT_RANK.get(file.format or "", 0), file.variant

    best = min((rank(file) for file in files if file.is_weights), default=None)
    return [file for file in files if rank(file) == best]
