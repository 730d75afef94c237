"""The usage events. Each is one line of JSON, and none holds a private model's name."""

import time

import msgspec
from msgspec import Struct

from modelfs import errors

COMMANDS = frozenset(
    {
        *("prefetch", "pin", "unpin", "rm", "refresh", "why", "ls", "status", "path"),
        *("top", "usage", "doctor", "verify", "install", "import", "cluster"),
        *("reload", "completion"),
        *("engine", "engine add", "engine build", "engine ls", "engine log", "engine forget"),
    }
)
OTHER = "other"
INTERRUPTED, BROKEN_PIPE, CRASH = "Interrupted", "BrokenPipe", "Crash"


class Event(Struct, tag_field="event", tag=str.lower):
    pass


class Start(Event):
    gpu: bool
    passthrough: bool
    limit: int


class Command(Event):
    name: str
    seconds: float
    error: str | None
    exit_code: int


class Fetch(Event):
    model: str | None  # None if it is private
    format: str
    files: int
    size: int
    seconds: float
    again: int  # bytes that had been evicted


class Build(Event):
    model: str | None
    format: str  # the recipe
    size: int
    seconds: float
    error: str | None
    again: bool


class Evict(Event):
    model: str | None
    recipe: str | None
    size: int


def command(name: str, seconds: float, error: str | None, exit_code: int) -> Command:
    """Any user can send these, so no word is kept that is not one of ours."""
    if error not in (None, INTERRUPTED, BROKEN_PIPE, CRASH):
        error = errors.by_name(error or "").__name__
    return Command(name if name in COMMANDS else OTHER, round(seconds, 3), error, exit_code)


def line(event: Event, version: str) -> bytes:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    fields = {"time": now, **msgspec.to_builtins(event), "version": version}
    return msgspec.json.encode(fields) + b"\n"
