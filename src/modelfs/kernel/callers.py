"""The processes that call into the mount: who they are, and whether they are being killed.

A caller ignores even SIGKILL until its request is answered, and pyfuse3 reports no interrupts.
So long waits look at the caller's pending signals.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from modelfs import processes

_POLL = 0.2


def _mask(*signals: int) -> int:
    return sum(1 << number - 1 for number in signals)


_KILL = _mask(signal.SIGKILL)
# These end a process even if it handles them. Others do not, and EINTR would only make
# a loader's isdir() say no.
_ENDING = _mask(signal.SIGINT, signal.SIGTERM)
_DUMPING = _mask(signal.SIGQUIT, signal.SIGABRT, signal.SIGXCPU)


def groups(pid: int, gid: int) -> Iterator[int]:
    yield gid
    yield from map(int, processes.status(pid).get("Groups", "").split())


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _fate(pid: int) -> tuple[bool, bool]:
    """Whether the caller is sure to die, and whether it has been asked to."""
    if not (status := processes.status(pid)):
        return _is_gone(pid), False
    own, shared, blocked, caught = (
        int(status[name], 16) for name in ("SigPnd", "ShdPnd", "SigBlk", "SigCgt")
    )
    pending = (own | shared) & ~blocked
    dying = bool(pending & (_KILL | _DUMPING & ~caught)) or "Z" in status["State"]
    return dying, bool(pending & _ENDING)


class Callers:
    def __init__(self) -> None:
        self._waits: dict[trio.CancelScope, tuple[int, bool]] = {}
        self._some = trio.Event()

    @contextmanager
    def watch(self, pid: int, *, only_if_dying: bool = False) -> Iterator[trio.CancelScope]:
        """Leave the block early, with no exception, if the caller should get EINTR."""
        with trio.CancelScope() as scope:
            if pid:  # 0 is a caller outside our pid namespace
                self._waits[scope] = pid, only_if_dying
                self._some.set()
            try:
                yield scope
            finally:
                self._waits.pop(scope, None)

    async def run(self) -> None:
        while True:
            if not self._waits:
                self._some = trio.Event()
                await self._some.wait()
            earlier = list(self._waits)
            await trio.sleep(_POLL)
            waits = {scope: self._waits[scope] for scope in earlier if scope in self._waits}
            fates = {pid: _fate(pid) for pid in {pid for pid, _ in waits.values()}}
            for scope, (pid, only_if_dying) in waits.items():
                dying, asked = fates[pid]
                if dying or (asked and not only_if_dying):
                    scope.cancel()
