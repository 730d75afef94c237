"""The reading processes. Each call ends in an outcome, which is a line in the reader's file."""

import errno
import json
import mmap
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stress_run.world import ENGINE, FLIPS, PATIENCE, SHARDS, SMALL, Model
from tests.support.readers import MIB

# What a mount may do. The last two only where the origin flips bytes.
RIGHT, NO_ROOM, CAUGHT, WITHHELD = "right", "no room", "bad bytes, then EIO", "EIO, no bad byte"
# What it may not.
WRONG, WHOLE, FAILED = "wrong byte", "whole corrupt file", "error"
NO_ENGINE = "no engine"  # the daemon's log tells which of the two that is

_WAYS = ("read", "mmap", "ranges", "list")
_TURN = 3  # seconds, after which the readers move on to the next model
_FORK = multiprocessing.get_context("fork")


class Readers:
    """Make them before any thread, as they are forks. They wait for `start`."""

    def __init__(self, count: int, seed: int, models: list[Model], mount: Path, folder: Path):
        self._models, self._mount, self._folder = models, mount, folder
        self._state = _FORK.RawValue("i", 0)  # waiting, reading, done
        self._since = _FORK.RawArray("d", count)  # when each began its call
        self._processes = [
            _FORK.Process(target=self._work, args=(number, seed), daemon=True)
            for number in range(count)
        ]
        for process in self._processes:
            process.start()

    def start(self) -> None:
        self._state.value = 1

    def longest_wait(self) -> float:
        return max((time.monotonic() - since for since in self._since if since), default=0)

    def finish(self) -> bool:
        """Whether all ended in time, and well."""
        self._state.value = 2
        for process in self._processes:
            while process.is_alive() and self.longest_wait() < PATIENCE:
                process.join(0.1)
        return all(process.exitcode == 0 for process in self._processes)

    def outcomes(self) -> list[dict]:
        files = self._folder.glob("reader-*")
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def _work(self, number: int, seed: int) -> None:
        dice, parent = random.Random(f"{seed} {number}"), os.getppid()
        with (self._folder / f"reader-{number}").open("w", buffering=1) as log:
            while self._state.value < 2 and os.getppid() == parent:
                time.sleep(dice.random())
                if self._state.value == 1:
                    self._since[number] = began = time.monotonic()
                    call = self._call(dice)
                    self._since[number] = 0
                    print(json.dumps(call | {"seconds": time.monotonic() - began}), file=log)

    def _call(self, dice: random.Random) -> dict:
        turn = int(time.monotonic() / _TURN) - (dice.random() < 0.3)
        model, way = self._models[turn % len(self._models)], dice.choice(_WAYS)
        view = dice.choice(["models", "hub", "engines" if model.built else "models"])
        name = dice.choice([*SHARDS, *model.files])
        files = {ENGINE: model.files[SHARDS[0]]} if view == "engines" else model.files
        name = ENGINE if view == "engines" else name
        flips = model.flipped and name in FLIPS
        call = {"way": way, "view": view, "file": f"{model.name}/{name}", "detail": ""}
        try:
            folder = model.folder(self._mount, view)
            if way == "list":
                return call | {"outcome": _list(folder, files)}
            descriptor = os.open(folder / name, os.O_RDONLY)
        except OSError as error:
            eio = NO_ENGINE if view == "engines" else WITHHELD if flips else FAILED
            excused = {errno.ENOSPC: NO_ROOM, errno.EIO: eio}
            return call | {"outcome": excused.get(error.errno, FAILED), "detail": str(error)}
        try:
            flip = FLIPS[name] if flips and name != SMALL else None
            outcome, detail = _Check(descriptor, files[name], flip).run(way, dice)
            return call | {"outcome": outcome, "detail": detail}
        finally:
            os.close(descriptor)


def _list(folder: Path, files: dict[str, bytes]) -> str:
    def fail(error: OSError) -> None:
        raise error

    found = Counter(
        (str(path.relative_to(folder)), path.stat().st_size)
        for above, _, names in os.walk(folder, onerror=fail)
        for path in (Path(above, name) for name in names if name != "modelfs-manifest.json")
    )
    return RIGHT if found == Counter((name, len(data)) for name, data in files.items()) else WRONG


class _Check:
    """One handle. `flip` is where it may see a wrong byte, if EIO then keeps it from the rest."""

    def __init__(self, descriptor: int, right: bytes, flip: int | None):
        self._descriptor, self._right, self._flip = descriptor, right, flip
        self._seen = mmap.mmap(-1, 2)  # shared with a fork: the flipped byte, another wrong one

    def run(self, way: str, dice: random.Random) -> tuple[str, str]:
        size, error = len(self._right), None
        pieces = [(at, MIB) for at in range(0, size + 1, MIB)]
        try:
            if way == "ranges":
                ranges = [(dice.randint(0, size), dice.randint(1, 300_000)) for _ in range(6)]
                self._compare(self._read, ranges)
            elif way == "mmap" and size:
                self._map(dice.sample(pieces, len(pieces)))
            else:
                self._compare(self._read, pieces)
            if self._seen[0] and way == "ranges":
                self._compare(self._read, pieces)
        except OSError as raised:
            error = raised
        if self._seen[1]:
            return WRONG, ""
        if not error:
            return WHOLE if self._seen[0] else RIGHT, ""
        if error.errno != errno.EIO or self._flip is None:
            return FAILED, str(error)
        return CAUGHT if self._seen[0] else WITHHELD, str(error)

    def _read(self, at: int, length: int) -> bytes:
        """A read that meets a failing page gives what came before it, and the next one fails."""
        got = b""
        while len(got) < length and (
            more := os.pread(self._descriptor, length - len(got), at + len(got))
        ):
            got += more
        return got

    def _map(self, pieces: list[tuple[int, int]]) -> None:
        if not (child := os.fork()):
            with suppress(BaseException):
                signal.signal(signal.SIGBUS, signal.SIG_DFL)
                view = mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ)
                self._compare(lambda at, length: view[at : at + length], pieces)
                os._exit(0)
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == -signal.SIGBUS:
            raise OSError(errno.EIO, "SIGBUS")
        if status:
            raise OSError(errno.EINVAL, f"the mapper ended with {status}")

    def _compare(self, read: Callable[[int, int], bytes], pieces: list[tuple[int, int]]) -> None:
        for at, length in pieces:
            if (got := read(at, length)) != (right := self._right[at : at + length]):
                flipped = bytearray(right)
                if self._flip is not None and 0 <= self._flip - at < len(right):
                    flipped[self._flip - at] ^= 0xFF
                self._seen[got != flipped] = 1
