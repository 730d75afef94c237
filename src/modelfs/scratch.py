"""One buffer for each thread that copies bulk bytes, since fresh memory is slow to touch."""

import mmap
import threading

from modelfs.units import MIB

LARGEST = 4 * MIB


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.view = memoryview(mmap.mmap(-1, LARGEST, mmap.MAP_PRIVATE))


_scratch = _Scratch()


def scratch(size: int = MIB) -> memoryview:
    return _scratch.view[:size]
