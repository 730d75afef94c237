"""Power cuts: an ext4 disk that loses whatever was not synced, at a chosen step of the daemon."""

import fcntl
import os
import struct
import subprocess
import sys
from pathlib import Path

_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2

# Runs the command that follows. Once a file exists, the power goes at that call of a function.
_CUTTER = """
import inspect, os, pkgutil, runpy, sys
root, disk, trigger, target, when, count, _, _, *sys.argv = sys.argv[1:]
sys.path.append(root)
from tests.support.power import cut
owner, _, name = target.rpartition(".")
owner = pkgutil.resolve_name(f"modelfs.{owner}")
function, calls = getattr(owner, name), []
def step(moment):
    if moment == when and os.path.exists(trigger):
        calls.append(moment)
        if len(calls) == int(count):
            cut(disk)
            os.kill(os.getpid(), 9)
def fatal(*arguments, **options):
    step("before")
    result = function(*arguments, **options)
    step("after")
    return result
async def fatal_later(*arguments, **options):
    step("before")
    result = await function(*arguments, **options)
    step("after")
    return result
setattr(owner, name, fatal_later if inspect.iscoroutinefunction(function) else fatal)
runpy.run_module("modelfs", run_name="__main__")
"""


def cutter(disk: Path, trigger: Path, target: str, when: str, count: int) -> list[str]:
    """A prefix for the daemon's command."""
    words = Path(__file__).parents[2], disk, trigger, target, when, count
    return [sys.executable, "-c", _CUTTER, *map(str, words)]


def cut(disk: Path | str) -> None:
    descriptor = os.open(disk, os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, _SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
    finally:
        os.close(descriptor)


def restore(disk: Path) -> None:
    """Mount again what `disks.disk` made. Nothing may be using it."""
    subprocess.run(["umount", disk], check=True)
    subprocess.run(["mount", "-o", "loop", disk.with_suffix(".img"), disk], check=True)
