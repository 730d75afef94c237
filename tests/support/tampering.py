"""Prefixes for a daemon's command, which then runs with one name in modelfs changed.

A target is a name below `modelfs`, such as `cache.store.sync` or `cache.store:Store.land`.
"""

import inspect
import itertools
import json
import os
import pkgutil
import runpy
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_START = f"""
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support.tampering import main
main()
"""


def raising(target: str, trigger: Path) -> list[str]:
    """Calls raise ZeroDivisionError for as long as the trigger exists."""
    return _prefix(target, "before", "raise", trigger)


def failing(target: str, trigger: Path, code: int) -> list[str]:
    """Likewise, with an OSError."""
    return _prefix(target, "before", "raise", trigger, code)


def held(target: str, trigger: Path) -> list[str]:
    """Calls wait for as long as the trigger exists."""
    return _prefix(target, "before", "hold", trigger)


def slowed(target: str, seconds: float) -> list[str]:
    return _prefix(target, "before", "sleep", seconds)


def killed(target: str, when: str, trigger: Path) -> list[str]:
    """Once the trigger exists, the daemon removes it and dies "before" or "after" a call."""
    return _prefix(target, when, "kill", trigger)


def cut_off(target: str, when: str, trigger: Path, count: int, disk: Path) -> list[str]:
    """Once the trigger exists, the disk's power goes "before" or "after" that call."""
    return _prefix(target, when, "cut", trigger, count, disk)


def replaced(target: str, value: object) -> list[str]:
    return _prefix(target, None, value)


def _prefix(*order: object) -> list[str]:
    return [sys.executable, "-c", _START, json.dumps(order, default=str)]


def _raise(trigger: str, code: int = 0) -> None:
    if os.path.exists(trigger):
        raise OSError(code, os.strerror(code)) if code else ZeroDivisionError("injected")


def _hold(trigger: str) -> None:
    while os.path.exists(trigger):
        time.sleep(0.02)


def _kill(trigger: str) -> None:
    if os.path.exists(trigger):
        os.unlink(trigger)
        os.kill(os.getpid(), signal.SIGKILL)


def _cut(trigger: str, count: int, disk: str) -> None:
    from tests.support import power  # only here, since it loads pytest into the daemon

    if os.path.exists(trigger) and next(_calls) == count:
        power.cut(disk)
        os.kill(os.getpid(), signal.SIGKILL)


_calls = itertools.count(1)
_ACTS = {"raise": _raise, "hold": _hold, "sleep": time.sleep, "kill": _kill, "cut": _cut}


def _wrap(function: Callable[..., Any], when: str, act: str, *words: object) -> Callable[..., Any]:
    def before(*arguments: object, **options: object) -> object:
        _ACTS[act](*words)
        return function(*arguments, **options)

    def after(*arguments: object, **options: object) -> object:
        result = function(*arguments, **options)
        _ACTS[act](*words)
        return result

    async def after_waiting(*arguments: object, **options: object) -> object:
        result = await function(*arguments, **options)
        _ACTS[act](*words)
        return result

    if when == "before":
        return before
    return after_waiting if inspect.iscoroutinefunction(function) else after


def main() -> None:
    order, _, _, *sys.argv = sys.argv[1:]  # python -m modelfs ...
    target, when, *how = json.loads(order)
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(f"modelfs.{path}")
    original = getattr(owner, name)
    setattr(owner, name, _wrap(original, when, *how) if when else how[0])
    runpy.run_module("modelfs", run_name="__main__")
