"""Content for tests, and the ways in which programs read it."""

import errno
import hashlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest

MIB = 1 << 20
NOBODY = 65534

# Touches every page of the files from many threads, then prints each file's SHA-256.
# As real loaders do, and Python's mmap does not, it keeps no descriptor.
MAPPER = """
import ctypes, hashlib, os, random, sys
from concurrent.futures import ThreadPoolExecutor
threads, gate, *paths = sys.argv[1:]
libc, views = ctypes.CDLL(None), []
libc.mmap.restype = ctypes.c_void_p
for path in paths:
    with open(path, "rb") as file:
        size = os.path.getsize(path)
        address = libc.mmap(None, ctypes.c_size_t(size), 1, 2, file.fileno(), ctypes.c_long(0))
        views.append(memoryview((ctypes.c_char * size).from_address(address)))
print("mapped", flush=True)
if gate == "gated":
    sys.stdin.readline()
pieces = [view[at : at + 300_000] for view in views for at in range(0, len(view), 300_000)]
random.Random(os.getpid()).shuffle(pieces)
with ThreadPoolExecutor(int(threads)) as pool:
    list(pool.map(hashlib.md5, pieces))
print(*(hashlib.sha256(view).hexdigest() for view in views))
"""


def content(size: int, seed: object = 0) -> bytes:
    return random.Random(f"{size} {seed}").randbytes(size)


def sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def shards(count: int, size: int, pattern: str = "model-{:05}-of-{:05}.safetensors") -> dict:
    return {pattern.format(n, count): content(size, (pattern, n)) for n in range(1, count + 1)}


@contextmanager
def fails(code: int) -> Iterator[None]:
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code]


def absent(path: Path) -> bool:
    """Unlike `not path.exists()`, this takes no other error for ENOENT."""
    try:
        path.stat()
    except FileNotFoundError:
        return True
    return False


def eventually(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)


@contextmanager
def python(script: str, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    """A reader in its own process, where a SIGBUS or a hang cannot take the tests down."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def mapper(*paths: Path, threads: int = 8, gated: bool = False) -> Iterator[subprocess.Popen[str]]:
    with python(MAPPER, threads, "gated" if gated else "free", *paths) as child:
        yield child


def hashes(child: subprocess.Popen[str]) -> list[str]:
    """Let a mapper finish."""
    output, _ = child.communicate("go\n")
    assert child.returncode == 0
    return output.removeprefix("mapped").split()


def as_user(uid: int = NOBODY, groups: Sequence[int] = ()) -> list[str]:
    """The prefix that runs a command as another user."""
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", membership]


def run(*command: object) -> subprocess.CompletedProcess[bytes]:
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, cwd="/", env={**os.environ, "LC_ALL": "C"})


def settled(mount) -> None:
    """Wait until the daemon has heard of every close, and fetches nothing."""

    def quiet() -> bool:
        status = mount.json("status")
        return not status["transfers"] and not status["open_files"]

    eventually(quiet)
