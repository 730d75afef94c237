"""The models of a run, and the settings under which they are read."""

from dataclasses import dataclass
from pathlib import Path

from tests.support.readers import MIB, content
from tests.support.recipes import recipe

SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
SMALL, ENGINE = "tokenizer.bin", "engine"
# The only bytes that the origin ever flips. The small file is checked before it opens.
FLIPS = {SHARDS[0]: 3 * MIB + 17, SHARDS[1]: 9 * MIB + 5, SMALL: 1000}
PATIENCE = 180  # seconds, after which a call counts as hung

CONFIG = f"""
open_timeout = {PATIENCE * 2}
stall_timeout = 2
branch_ttl = 3
min_free = 0
builds = 2
build_backoff = 0
{recipe("copy", f'sleep 0.2; cat "$1/{SHARDS[0]}" > "$2/{ENGINE}"')}"""

_MODELS = 15


@dataclass(frozen=True)
class Model:
    name: str
    files: dict[str, bytes]
    flipped: bool  # only these may ever be sent with a wrong byte
    built: bool

    @property
    def repo(self) -> str:
        return f"acme/{self.name}"

    def folder(self, mount: Path, view: str) -> Path:
        if view == "models":
            return mount / "models" / self.repo / "main"
        if view == "engines":
            return mount / "engines/by-name/copy" / self.repo / "main"
        repo = mount / "hub" / f"models--acme--{self.name}"
        return repo / "snapshots" / (repo / "refs/main").read_text()


def models() -> list[Model]:
    made = []
    for number in range(_MODELS):
        sizes = {SHARDS[0]: 10 * MIB + 1, SHARDS[1]: 12 * MIB, SMALL: MIB + 7, "sub/empty": 0}
        files = {name: content(size, (number, name)) for name, size in sizes.items()}
        files["config.json"] = b'{"number": %d}' % number
        made.append(Model(f"model{number:02}", files, number % 3 == 1, number % 3 == 0))
    return made


def limit(of: list[Model]) -> int:
    """A third of the models, before any engine."""
    return sum(len(data) for model in of for data in model.files.values()) // 3
