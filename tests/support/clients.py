"""huggingface_hub in a process of its own, with a mount's hub/ as its cache."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.support.mount import Mount, clean_environment

# Answers each line, an expression, with its value or its exception's name, and what was logged.
_SERVE = """
import gc, json, logging, os, sys, traceback
sys.path[:0] = sys.argv[1:]
from pathlib import Path
import huggingface_hub as hf
def read(path):
    return Path(path).read_text()
said = []
handler = logging.Handler()
handler.emit = lambda record: said.append(record.getMessage())
logging.getLogger("huggingface_hub").addHandler(handler)
for line in sys.stdin:
    try:
        value = eval(line)
    except Exception as error:
        traceback.print_exc()
        value = type(error).__name__
    gc.collect()  # a model keeps its files mapped
    print(json.dumps([value, said], default=str), flush=True)
    said.clear()
"""


class Client:
    def __init__(self, process: subprocess.Popen[str]):
        self._process = process
        self.said: list[str] = []

    def __call__(self, expression: str) -> Any:
        """It may use `hf`, `os`, `Path` and `read(path)`."""
        print(expression, file=self._process.stdin, flush=True)
        value, said = json.loads(self._process.stdout.readline())
        self.said += said
        return value

    def load(self, loader: str, *sources: object) -> Any:
        """Call a function of `loaders`. The checkout must be among the client's libraries."""
        module = "__import__('importlib').import_module('tests.support.loaders')"
        return self(f"{module}.{loader}(*{list(map(str, sources))!r})")

    def fetch(self, repo: str, file: str, **options: object) -> str:
        """The text of the file that `hf_hub_download` gives, or the name of its exception."""
        return self(f"read(hf.hf_hub_download({repo!r}, {file!r}, **{options!r}))")


def client_environment(fs: Mount, home: Path, *, online: bool) -> dict[str, str]:
    env = clean_environment(home, fs.endpoint) | {"HF_HUB_CACHE": str(fs.path / "hub")}
    env |= {f"HF_HUB_DISABLE_{part}": "1" for part in ("XET", "TELEMETRY", "PROGRESS_BARS")}
    return env | {"HF_HUB_OFFLINE": str(int(not online))}


@contextmanager
def start_client(
    python: Sequence[str], env: dict[str, str], libraries: Sequence[Path]
) -> Iterator[Client]:
    command = [*python, "-c", _SERVE, *map(str, libraries)]
    with subprocess.Popen(
        command, env=env, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Client(process)
        finally:
            process.kill()
