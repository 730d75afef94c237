"""The built-in recipes. Their commands run the scripts in `builders`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from modelfs.errors import BadInput
from modelfs.recipes import inputs
from modelfs.recipes.recipe import Recipe
from modelfs.values import Parser, Value, one_of, whole_number, within

_BUILDERS = Path(__file__).parent.with_name("builders")
_SHAPE = re.compile(r"([^\s,']+):(\d{1,9}(?:x\d{1,9})*)", re.ASCII)


@dataclass(frozen=True)
class BuiltIn:
    revision: int  # goes up whenever the script would write something else
    outputs: tuple[str, ...]
    chooser: inputs.Chooser
    options: Mapping[str, tuple[Value, Parser]] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
    arguments: tuple[str, ...] = ()
    gpu: bool = False
    input: str | None = None
    has_tools: bool = False  # whether it runs programs from a folder that the config may name


def recipe(name: str, python: str, tools: str | None) -> Recipe:
    kind = BUILT_IN[name]
    start = (python, str(_BUILDERS / "__main__.py"), name, *([f"--tools={tools}"] if tools else []))
    return Recipe(
        name=name,
        command=(
            *(re.sub(r"\{[\w-]+\}", r"{\g<0>}", word) for word in start),
            *("--model={model}", "--out={out}", *kind.arguments),
            *(f"--{option}={{{option}}}" for option in kind.options),
        ),
        version=(*start, "--version"),
        identity=f"built-in {name} {kind.revision}",
        options={option: default for option, (default, _) in kind.options.items()},
        parsers={option: parse for option, (_, parse) in kind.options.items()},
        ignore=kind.ignore,
        outputs=kind.outputs,
        gpu=kind.gpu,
        input=kind.input,
        reads=(str(_BUILDERS), *([tools] if tools else [])),
        chooser=kind.chooser,
    )


def _file(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts:
        raise BadInput(f"{text!r} leads outside the model", "write a path like onnx/model.onnx")
    return "/".join(path.parts)


def _shapes(text: str) -> str:
    shapes = {}
    for part in filter(None, map(str.strip, text.split(","))):
        if not (match := _SHAPE.fullmatch(part)) or match[1] in shapes:
            raise BadInput(
                f"{part!r} is not one input's shape", "write input_ids:1x128,attention_mask:1x128"
            )
        shapes[match[1]] = "x".join(str(int(length)) for length in match[2].split("x"))
    return ",".join(f"{name}:{shape}" for name, shape in sorted(shapes.items()))


def _capabilities(text: str) -> str:
    parts = [re.sub(r"^sm_?|\.", "", part.strip().lower()) for part in text.split(",") if part]
    if not all(re.fullmatch(r"[1-9][0-9]{1,2}", part) for part in parts):
        raise BadInput(f"{text!r} is not a list of compute capabilities", "write one like 86,89")
    return ",".join(sorted(set(parts), key=int))


def _choice(*choices: str) -> tuple[Value, Parser]:
    return choices[0], one_of(*choices)


def _count(default: int, least: int, most: int) -> tuple[Value, Parser]:
    return default, within(whole_number, str(least), str(most))


_ONNX = {"file": ("", _file), "data": ("", _file)}
_TENSORRT = {
    **_ONNX,
    **{f"{bound}_shapes": ("", _shapes) for bound in ("min", "opt", "max")},
    "level": _count(3, 0, 5),
}
_TRTLLM_LIMITS = ("batch_size", "input_len", "seq_len", "num_tokens", "beam_width")

BUILT_IN = {
    "safetensors": BuiltIn(
        revision=1,
        outputs=("*.safetensors",),
        chooser=inputs.pickled_model,
        arguments=(f"--pickles={inputs.PICKLED_WEIGHTS}",),
    ),
    "onnxruntime": BuiltIn(
        revision=1,
        outputs=("model.o*",),
        chooser=inputs.onnx_model,
        options={
            **_ONNX,
            # Not "all", which lays weights out for the vector width of the CPU that builds.
            "level": _choice("extended", "basic", "none"),
            "format": _choice("onnx", "ort"),
        },
    ),
    "ctranslate2": BuiltIn(
        revision=1,
        outputs=("model.bin", "config.json"),
        chooser=inputs.transformers_model,
        options={
            "quantization": _choice(
                *("none", "int8", "int8_float32", "int8_float16", "int8_bfloat16"),
                *("int16", "float16", "bfloat16", "float32"),
            )
        },
    ),
    "tensorrt-rtx": BuiltIn(
        revision=1,
        outputs=("model.engine",),
        chooser=inputs.onnx_model,
        options={
            **_TENSORRT,
            "max_batch": _count(8, 1, 10**9),
            "max_length": _count(512, 1, 10**9),
            "capabilities": ("", _capabilities),
        },
    ),
    "tensorrt": BuiltIn(
        revision=1,
        outputs=("model.engine",),
        chooser=inputs.onnx_model,
        options={**_TENSORRT, "precision": _choice("model", "fp16", "bf16")},
        gpu=True,
        has_tools=True,
    ),
    "trtllm": BuiltIn(
        revision=1,
        outputs=("config.json", "rank0.engine"),
        chooser=inputs.Matching(["*"], ()),
        options={
            **{f"max_{limit}": _count(0, 0, 10**9) for limit in _TRTLLM_LIMITS},
            "gemm_plugin": _choice("auto", "float16", "bfloat16", "float32", "disable"),
            "workers": _count(1, 1, 64),
        },
        ignore=frozenset({"workers"}),
        gpu=True,
        input="trtllm-checkpoint",
        has_tools=True,
    ),
    "trtllm-checkpoint": BuiltIn(
        revision=1,
        outputs=("config.json", "rank0.safetensors"),
        chooser=inputs.transformers_model,
        options={
            "dtype": _choice("auto", "float16", "bfloat16", "float32"),
            "tp_size": _count(1, 1, 256),
            "pp_size": _count(1, 1, 256),
            "workers": _count(1, 1, 64),
        },
        ignore=frozenset({"workers"}),
        gpu=True,
        has_tools=True,
    ),
}
