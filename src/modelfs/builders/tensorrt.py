"""A TensorRT engine from an ONNX file, built by trtexec for this host's GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

from . import shapes
from .common import Options, onnx_file, program, run

_USUAL_FOLDER = "/usr/src/tensorrt/bin"
_BANNER = re.compile(r"\[TensorRT v(\d+)\]( \[b\d+\])?")
_FIRST_WITH_THESE_FLAGS = 8600
_FIRST_STRONGLY_TYPED = 110000


def versions(options: Options) -> list[str]:
    banner = _banner(_trtexec(options))
    return [f"trtexec v{banner[1]}{banner[2] or ''}"]


def build(options: Options) -> None:
    trtexec = _trtexec(options)
    flags = [
        f"--onnx={onnx_file(options)}",
        f"--saveEngine={Path(options['out'], 'model.engine')}",
        "--skipInference",
        f"--builderOptimizationLevel={options['level']}",
    ]
    if ranges := shapes.ranges(options):
        for index, bound in enumerate(shapes.BOUNDS):
            named = (
                f"{_quoted(name)}:{shapes.spell(all3[index])}" for name, all3 in ranges.items()
            )
            flags.append(f"--{bound}Shapes={','.join(named)}")
    if (precision := options["precision"]) != "model":
        if int(_banner(trtexec)[1]) >= _FIRST_STRONGLY_TYPED:
            sys.exit(
                f"TensorRT 11 and newer have no --{precision}; "
                f"leave `precision` out, and set `file` to an ONNX file in {precision}"
            )
        flags.append(f"--{precision}")
    run(trtexec, *flags)


def _trtexec(options: Options) -> str:
    folders = [options["tools"]] if "tools" in options else [*os.get_exec_path(), _USUAL_FOLDER]
    return program("trtexec", folders, "install TensorRT, or set `tools` in [recipes.tensorrt]")


def _banner(trtexec: str) -> re.Match[str]:
    said = subprocess.run([trtexec, "--help"], capture_output=True, text=True, errors="replace")
    if not (banner := _BANNER.search(said.stdout + said.stderr)):
        last = said.stderr.strip().rpartition("\n")[2] or f"it exited with {said.returncode}"
        sys.exit(f"{trtexec} does not tell its version: {last}")
    if int(banner[1]) < _FIRST_WITH_THESE_FLAGS:
        sys.exit(f"{trtexec} is from TensorRT v{banner[1]}; install 8.6 or newer")
    return banner


def _quoted(name: str) -> str:
    return f"'{name}'" if ":" in name else name
