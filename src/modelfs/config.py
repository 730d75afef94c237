"""The daemon's settings. Flags beat the environment, which beats the file."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelfs import repo_lists, text_files
from modelfs.errors import BadInput
from modelfs.recipes import Recipe, from_tables
from modelfs.store_settings import SharedSettings, StoreSettings
from modelfs.store_settings.tables import shared_from, stores_from
from modelfs.telemetry.settings import Address, parse_address
from modelfs.units import parse_duration, parse_size
from modelfs.values import at, hint, switch, whole_number, within

SYSTEM_FILE = Path("/etc/modelfs/config.toml")


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelfs"


def _default_tls_workers() -> int:
    """With few cores the lock is not the limit, and a worker would only add a copy."""
    cores = os.process_cpu_count() or 1
    return min(8, cores // 2) if cores >= 4 else 0


@dataclass
class Config:
    """A reload changes it in place, so read each setting when it is needed."""

    cache_dir: Path = field(default_factory=_default_cache_dir)
    limit: int | None = None  # None: fitted to the disk
    min_free: int | None = None  # None: fitted to the disk
    branch_ttl: float = 300
    branch_hold: float = 600
    open_timeout: float = 20
    read_timeout: float = 300
    stall_timeout: float = 15
    connections: int = 24
    tls_workers: int = field(default_factory=_default_tls_workers)
    bandwidth: int = 0  # bytes a second; 0: no cap
    verify_first: bool = False
    passthrough: bool = True
    group: str = "modelfs"
    builds: int = 1  # at a time
    max_engines: int = 0  # 0: no cap
    build_backoff: float = 60
    metrics: Address | None = None
    allow: tuple[str, ...] = ()  # none: every repo
    deny: tuple[str, ...] = ()
    pins: tuple[repo_lists.Pin, ...] = ()
    recipes: Mapping[str, Recipe] = field(default_factory=lambda: from_tables({}))
    stores: Mapping[str, StoreSettings] = field(default_factory=dict)
    shared: SharedSettings | None = None


def _rate(text: str) -> int:
    size = text.removesuffix("/s")
    if size.endswith("b") and not size.islower():
        raise BadInput(f"{text!r} could mean bits or bytes", "write bytes a second, like 100MB/s")
    return parse_size(size) and within(parse_size, "100kB", "1TB")(size)


def _folder(text: str) -> Path:
    if not text or "\0" in text:
        raise BadInput(f"{text!r} is not a folder's name")
    return Path(os.path.expanduser(text))


_timeout = within(parse_duration, "0.1s", "1d")
_PARSERS: dict[str, Callable[[str], object]] = {
    "cache_dir": _folder,
    "limit": within(parse_size, "4MiB", "1000PB"),
    "min_free": parse_size,
    "branch_ttl": parse_duration,
    "branch_hold": parse_duration,
    "open_timeout": _timeout,
    "read_timeout": _timeout,
    "stall_timeout": _timeout,
    "connections": within(whole_number, "1", "256"),
    "tls_workers": within(whole_number, "0", "256"),
    "bandwidth": _rate,
    "verify_first": switch,
    "passthrough": switch,
    "group": str,
    "builds": within(whole_number, "1", "256"),
    "max_engines": within(whole_number, "0", "1000000"),
    "build_backoff": parse_duration,
    "metrics": parse_address,
}


def find(file: Path | None) -> Path | None:
    """The config file: this one, else MODELFS_CONFIG, else the system's if it exists."""
    if file is None and (named := os.environ.get("MODELFS_CONFIG")):
        return Path(named)
    return file or (SYSTEM_FILE if os.path.exists(SYSTEM_FILE) else None)


def load(file: Path | None, flags: Mapping[str, str | None]) -> Config:
    file = find(file)
    return parse(file, read(file), flags)


def parse(file: Path | None, text: str, flags: Mapping[str, str | None]) -> Config:
    """Settings from the text of `file`, MODELFS_* and `flags`."""
    values: dict[str, Any] = {}
    given: list[tuple[str, str, object]] = []
    if unit_cache := os.environ.get("CACHE_DIRECTORY"):
        given.append(("CACHE_DIRECTORY", "cache_dir", unit_cache))
    settings = _tables(file, text) if file else {}
    values["stores"] = stores_from(settings.pop("stores", {}), file.parent if file else Path())
    if file:
        with at(str(file)):
            values["recipes"] = from_tables(settings.pop("recipes", {}))
            values["shared"] = shared_from(settings.pop("shared", None), values["stores"])
        given += [(f"{file}: {key}", key, value) for key, value in settings.items()]
    for key in (*_PARSERS, *repo_lists.PARSERS):
        if value := os.environ.get(variable := f"MODELFS_{key.upper()}"):
            given.append((variable, key, value))
        if (value := flags.get(key)) is not None:
            given.append((f"--{key.replace('_', '-')}", key, value))

    for place, key, raw in given:
        with at(place):
            values[key] = _parse(key, raw)
    return Config(**values)


def _parse(key: str, raw: object) -> object:
    if key in repo_lists.PARSERS:
        return repo_lists.PARSERS[key](raw)
    if key not in _PARSERS:
        known = [*_PARSERS, *repo_lists.PARSERS, "recipes", "stores", "shared"]
        raise BadInput("no such setting", hint(key, known, "settings"))
    if not isinstance(raw, str | int | float):
        raise BadInput(f"expected one value, not a {type(raw).__name__}")
    return _PARSERS[key](str(raw).strip())


def read(file: Path | None) -> str:
    text = text_files.read(file, "a config file")[1] if file else ""
    return re.sub(r"\r\n?", "\n", text)


def _tables(file: Path, text: str) -> dict[str, Any]:
    try:
        settings = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{file}: {error}", _syntax_hint(text, str(error))) from None
    if isinstance(folder := settings.get("cache_dir"), str) and folder.strip():
        settings["cache_dir"] = str(file.parent / os.path.expanduser(folder.strip()))
    return settings


def _syntax_hint(text: str, error: str) -> str:
    """Never quotes the line, which may hold a secret."""
    place = re.search(r"line (\d+), column (\d+)", error)
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :] if place else ""
    if not rest[:1].isascii():
        return f"that is a {unicodedata.name(rest[0], 'foreign character').lower()}; type it again"
    if rest.startswith("```"):
        return "remove the Markdown fence"
    return 'names, sizes and durations need quotes: "500GB"'
