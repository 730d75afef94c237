"""Which of a model's files each kind of builder gets, judged by names and sizes."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from modelfs import selection
from modelfs.errors import BadInput, NotFound
from modelfs.values import Value

Chooser = Callable[[Mapping[str, int], Mapping[str, Value]], list[str]]

PICKLED_WEIGHTS = r"(pytorch_model|adapter_model)[^/]*\.bin$"

_PROSE = re.compile(r"(^|/)(readme|license|licence|notice)(\.txt)?$|\.md$", re.IGNORECASE)
_USUAL_ONNX = ("model.onnx", "onnx/model.onnx")
_MOST_NAMED = 20


@dataclass(frozen=True)
class Matching:
    include: Sequence[str]
    exclude: Sequence[str]

    def __call__(self, sizes: Mapping[str, int], _: Mapping[str, Value]) -> list[str]:
        include, exclude = self.include, self.exclude
        usable = [pattern for pattern in include if _chosen(sizes, [pattern], ())]
        files = _chosen(sizes, usable, exclude) if usable or not include else []
        if not files:
            wanted = f"matches {', '.join(include)}" if include else "that a loader needs is left"
            raise BadInput(f"no file of the model {wanted}")
        return files


for_a_loader = Matching((), ())


def pickled_model(sizes: Mapping[str, int], options: Mapping[str, Value]) -> list[str]:
    files = for_a_loader(sizes, options)
    if any(re.search(PICKLED_WEIGHTS, file) for file in files):
        return files
    if any(file.endswith(".safetensors") for file in files):
        raise BadInput("the model has safetensors already", "read it under models/")
    raise BadInput("the model has no pytorch_model.bin, or any like it, to convert")


def transformers_model(sizes: Mapping[str, int], options: Mapping[str, Value]) -> list[str]:
    """Without its prose, so that a new model card makes no new engine, and without its code."""
    top = {path: size for path, size in sizes.items() if "/" not in path}
    files = for_a_loader(top, options) if "config.json" in top else []
    if not any(file.endswith(".safetensors") or re.search(PICKLED_WEIGHTS, file) for file in files):
        raise BadInput(
            "the model needs a config.json with PyTorch or safetensors weights beside it"
        )
    return [file for file in files if not _PROSE.search(file) and not file.endswith(".py")]


def onnx_model(sizes: Mapping[str, int], options: Mapping[str, Value]) -> list[str]:
    """One ONNX file and its external data."""
    models = sorted(path for path in sizes if path.endswith(".onnx"))
    if not models:
        raise BadInput("the model has no .onnx file", "use a repo with an ONNX export")
    usual = [path for path in _USUAL_ONNX if path in sizes] or models[: len(models) == 1]
    file = str(options["file"]) or next(iter(usual), "")
    if file not in models:
        problem = f"no ONNX file {file}" if file else f"{len(models)} ONNX files"
        named = ", ".join(models[:_MOST_NAMED]) + (", ..." if models[_MOST_NAMED:] else "")
        raise BadInput(f"the model has {problem}", f"choose with -o file=, from {named}")
    data = [
        path
        for path in sizes
        if path not in models
        and (
            re.fullmatch(rf"{re.escape(file[:-5])}(\.onnx)?[._](data|weights?)[\w.-]*", path)
            or fnmatchcase(path, str(options["data"]))
        )
    ]
    return [file, *data]


def _chosen(sizes: Mapping[str, int], include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    try:
        found = selection.choose(sizes, include, exclude)
    except NotFound:
        return []
    if found.quantisations:
        names = ", ".join(quantisation.name for quantisation in found.quantisations)
        raise BadInput(
            f"the model has several quantisations: {names}", "choose one with the recipe's include"
        )
    return found.files
