"""The daemon's settings. Flags beat the environment, which beats the file."""

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from modelfs.errors import BadInput
from modelfs.units import MIB, parse_duration, parse_size

SYSTEM_FILE = Path("/etc/modelfs/config.toml")

N = TypeVar("N", int, float)


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelfs"


@dataclass(frozen=True)
class Config:
    cache_dir: Path = field(default_factory=_default_cache_dir)
    limit: int | None = None  # None: fitted to the disk
    min_free: int | None = None  # None: fitted to the disk
    branch_ttl: float = 300
    branch_hold: float = 600
    open_timeout: float = 20
    read_timeout: float = 300
    stall_timeout: float = 15
    connections: int = 32
    bandwidth: int = 0  # bytes a second; 0: no cap
    verify_first: bool = False
    passthrough: bool = True
    group: str = "modelfs"


def _within(parse: Callable[[str], N], least: str, most: str) -> Callable[[str], N]:
    def checked(text: str) -> N:
        if not parse(least) <= (value := parse(text)) <= parse(most):
            raise BadInput(f"{text!r} is out of range", f"use {least} to {most}")
        return value

    return checked


def _count(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise BadInput(f"{text!r} is not a whole number") from None


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise BadInput(f"{text!r} is neither true nor false")
    return text.lower() in ("1", "true", "yes", "on")


def _rate(text: str) -> int:
    size = text.removesuffix("/s")
    if size.endswith("b") and not size.islower():
        raise BadInput(f"{text!r} could mean bits or bytes", "write bytes a second, like 100MB/s")
    return parse_size(size) and _within(parse_size, "100kB", "1TB")(size)


def _folder(text: str) -> Path:
    if not text or "\0" in text:
        raise BadInput(f"{text!r} is not a folder's name")
    return Path(os.path.expanduser(text))


_timeout = _within(parse_duration, "0.1s", "1d")
_PARSERS: dict[str, Callable[[str], object]] = {
    "cache_dir": _folder,
    "limit": _within(parse_size, "4MiB", "1000PB"),
    "min_free": parse_size,
    "branch_ttl": parse_duration,
    "branch_hold": parse_duration,
    "open_timeout": _timeout,
    "read_timeout": _timeout,
    "stall_timeout": _timeout,
    "connections": _within(_count, "1", "256"),
    "bandwidth": _rate,
    "verify_first": _switch,
    "passthrough": _switch,
    "group": str,
}


def load(file: Path | None, flags: Mapping[str, str | None]) -> Config:
    """Settings from `file` (else MODELFS_CONFIG, else the system's), MODELFS_* and `flags`."""
    if file is None and (named := os.environ.get("MODELFS_CONFIG")):
        file = Path(named)
    if file is None and os.path.exists(SYSTEM_FILE):
        file = SYSTEM_FILE

    given: list[tuple[str, str, object]] = []
    if unit_cache := os.environ.get("CACHE_DIRECTORY"):
        given.append(("CACHE_DIRECTORY", "cache_dir", unit_cache))
    if file:
        given += [(f"{file}: {key}", key, value) for key, value in _read(file).items()]
    for key in _PARSERS:
        if value := os.environ.get(variable := f"MODELFS_{key.upper()}"):
            given.append((variable, key, value))
        if (value := flags.get(key)) is not None:
            given.append((f"--{key.replace('_', '-')}", key, value))

    values: dict[str, Any] = {}
    for place, key, raw in given:
        try:
            values[key] = _parse(key, raw)
        except BadInput as error:
            raise BadInput(f"{place}: {error.cause}", error.remedy) from None
    return Config(**values)


def _parse(key: str, raw: object) -> object:
    if key not in _PARSERS:
        close = difflib.get_close_matches(key.lower(), _PARSERS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_PARSERS)}"
        raise BadInput("no such setting", hint)
    if not isinstance(raw, str | int | float):
        raise BadInput(f"expected one value, not a {type(raw).__name__}")
    return _PARSERS[key](str(raw).strip())


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MIB + 1)
        if len(text) > MIB:
            raise BadInput(f"{file} is over 1 MiB, too large for a config file")
        settings = tomllib.loads(text)
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text", "save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{file}: {error}", 'sizes and durations need quotes: "500GB"') from None
    if isinstance(folder := settings.get("cache_dir"), str) and folder.strip():
        settings["cache_dir"] = str(file.parent / os.path.expanduser(folder.strip()))
    return settings
