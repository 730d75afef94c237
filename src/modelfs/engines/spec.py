"""What an engine is made of, and the hash that names it. Pure."""

import hashlib
import json

import msgspec

from modelfs.recipes import Value

MANIFEST = "modelfs-manifest.json"


class Tools(msgspec.Struct, frozen=True):
    recipe: str  # the recipe's identity
    builder: str  # what the version probe printed
    cpu: str
    gpu: str | None

    def changes(self, now: Tools) -> list[str]:
        found = ["the recipe has changed"] if now.recipe != self.recipe else []
        for what in ("builder", "cpu", "gpu"):
            if (old := getattr(self, what)) != (new := getattr(now, what)):
                found.append(f"the {what} was {old!r} and is now {new!r}")
        return found


class Spec(msgspec.Struct, frozen=True):
    """Enough to build the engine again, however long ago it and its model were evicted."""

    hash: str
    recipe: str
    options: dict[str, Value]
    tools: Tools
    inputs: dict[str, str]  # path: digest, if it is built from a model's files
    upstream: str | None  # or else the engine that it is built from
    repo: str
    commit: str
    given: dict[str, str]  # the options as they were asked for, over all stages

    def manifest(self) -> bytes:
        fields = msgspec.structs.asdict(self)
        del fields["given"]
        return msgspec.json.format(msgspec.json.encode({"format": 1, **fields})) + b"\n"


def engine_hash(
    recipe: str,
    options: dict[str, Value],
    tools: Tools,
    inputs: dict[str, str],
    upstream: str | None,
) -> str:
    """Of content and tools alone, so like hosts agree. `options` are those that matter."""
    key = ["modelfs engine 1", recipe, options, msgspec.to_builtins(tools), inputs, upstream]
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
