"""TensorRT-LLM engines, one for each rank of a converted checkpoint."""

import os
import re
import sys
from pathlib import Path

from .common import Options, installed, program, run

_FIRST_WITHOUT_ENGINES = (1, 3)
_REMEDY = "set `python` in [recipes.trtllm] to an environment with TensorRT-LLM 1.2 or older"


def library() -> str:
    found = installed(_REMEDY, "tensorrt_llm")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) >= _FIRST_WITHOUT_ENGINES:
        sys.exit(f"{found} builds no engines, and loads paths under models/ directly; or {_REMEDY}")
    return found


def versions(_: Options) -> list[str]:
    found = [library(), installed(_REMEDY, "tensorrt", "tensorrt-cu13", "tensorrt-cu12")]
    _trtllm_build()
    return found


def build(options: Options) -> None:
    checkpoint, out = Path(options["model"]), Path(options["out"])
    flags = ["--gemm_plugin", options["gemm_plugin"], "--workers", options["workers"]]
    for option, value in options.items():
        if option.startswith("max_") and value != "0":
            flags += [f"--{option}", value]
    run(_trtllm_build(), "--checkpoint_dir", checkpoint, "--output_dir", out, *flags)
    expect_ranks(out, len(list(checkpoint.glob("rank*.safetensors"))), "engine")


def expect_ranks(out: Path, count: int, suffix: str) -> None:
    """The tools can lose a worker and still exit with 0."""
    for rank in range(count):
        if not (out / f"rank{rank}.{suffix}").is_file():
            sys.exit(f"rank{rank}.{suffix} was not written; memory may have run out")


def _trtllm_build() -> str:
    return program("trtllm-build", [os.path.dirname(sys.executable), *os.get_exec_path()], _REMEDY)
