"""Aborts a test's mounts when its time is up, then signals the test.

It is a process of its own, since a test that hangs in a page fault holds the interpreter lock.
Each line of input is `start SECONDS`, `mount PATH` or `done`.
"""

import os
import signal
import sys
from pathlib import Path

from tests.support.system import force_unmount

mounts: list[Path] = []


def expire(*_: object) -> None:
    for path in mounts:
        force_unmount(path)
    os.kill(os.getppid(), signal.SIGALRM)


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, expire)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for line in sys.stdin:
        word, _, value = line.rstrip("\n").partition(" ")
        if word == "mount":
            mounts.append(Path(value))
        else:
            mounts.clear()
            signal.alarm(int(value or 0))
    for path in mounts:  # the tests have died
        force_unmount(path)
