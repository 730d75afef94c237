"""Small shell recipes, for tests of everything around a builder."""

import json
from pathlib import Path

UPPER = 'tr a-z A-Z < "$1/config.json" > "$2/engine"'


def recipe(name: str, script: str = UPPER, *arguments: str, version: str = "1.0", **more) -> str:
    """The TOML for a recipe whose script gets the model as $1 and the output folder as $2."""
    table = {
        "command": ["sh", "-ec", script, "sh", "{model}", "{out}", *arguments],
        "version": ["echo", version],
        **more,
    }
    return f"[recipes.{name}]\n" + "".join(f"{k} = {_toml(v)}\n" for k, v in table.items())


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def add(fs, name: str, model: str = "acme/tiny", *options: str) -> Path:
    flags = [word for option in options for word in ("-o", option)]
    return Path(fs.cli("engine", "add", name, model, *flags).stdout.removesuffix("\n"))


def builds(fs) -> int:
    return fs.log().count("INFO building engines/")


def states(fs) -> dict[str, str]:
    return {engine["hash"]: engine["state"] for engine in fs.json("engine", "ls")}
