"""What the builders share. Each has `versions(options)` and `build(options)`.

`sys.exit(text)` is how one fails in a single line.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

Options = Mapping[str, str]


def installed(remedy: str, *names: str) -> str:
    """Name and version of a package that is published under any of these names."""
    found = []
    for name in names:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    if not found:
        sys.exit(f"{names[0]} is not installed for {sys.executable}; {remedy}")
    return ", ".join(found)


def from_extra(extra: str, *packages: str | Sequence[str]) -> list[str]:
    remedy = f"install modelfs with its [{extra}] extra, or set `python` in [recipes.{extra}]"
    return [installed(remedy, *([one] if isinstance(one, str) else one)) for one in packages]


def program(name: str, folders: Sequence[str], remedy: str) -> str:
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        sys.exit(f"{name} is not installed; {remedy}")
    return found


def run(*command: str | Path) -> None:
    words = list(map(str, command))
    print(shlex.join(words), flush=True)
    if status := subprocess.call(words):
        ending = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
        sys.exit(f"{words[words[0] == sys.executable]} {ending}")


def onnx_file(options: Options) -> Path:
    model = Path(options["model"])
    found = {str(path.relative_to(model)): path for path in sorted(model.rglob("*.onnx"))}
    name = options["file"] or (next(iter(found)) if len(found) == 1 else "")
    if name not in found:
        sys.exit(f"set the option `file` to one of the input's ONNX files: {', '.join(found)}")
    return found[name]
