"""One host's turn at a download or a build, by conditional write.

It only saves work: whatever goes wrong with it, the worst is that two hosts do the same.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import trio

from modelfs.errors import ModelfsError
from modelfs.shared.layout import Claim
from modelfs.shared.shelf import Area

_CLOCK_SKEW = 300  # seconds
_LONGEST = 600
_RELEASE_ON_EXIT = 2


def poll_interval(waited: float, urgent: bool) -> float:
    return max(0.1, min(waited / 10, 1 if urgent else 5))


class Lease:
    def __init__(
        self, area: Area, key: str, nursery: trio.Nursery, seconds: float | None = None
    ) -> None:
        self._seconds = seconds or area.shelf.settings.lease
        self.alive: Callable[[], bool] = lambda: True  # it is renewed only while work goes on
        self._area = area
        self._key = key
        self._nursery = nursery
        self._holder = secrets.token_hex(8)
        self._rival: tuple[str | None, float] = None, 0  # a version, and when it was first seen
        self._keeping: trio.Event | None = None  # set on release
        self._writing = trio.Lock()

    @property
    def is_held(self) -> bool:
        return self._keeping is not None

    async def take(self, *, claim: bool = True) -> bool:
        """False while another host has it. If nobody has, a host that may write takes it."""
        claim &= self._area.writable
        async with self._writing:
            free = await self._area.shelf.ask(lambda: self._take(claim))
        if free and claim and self._keeping is None:
            self._keeping = trio.Event()
            self._nursery.start_soon(self._keep, self._keeping)
        return free

    def release(self) -> None:
        if self._keeping is not None:
            self._keeping.set()
            self._keeping = None

    def _take(self, claim: bool) -> bool:
        found, version = self._area.read(self._key, Claim)
        if found and found.holder != self._holder and self._is_live(found, version):
            return False
        return not claim or self._write(version)

    def _is_live(self, claim: Claim, version: str | None) -> bool:
        """By this host's own clock, unless it is older than any two clocks differ."""
        if version != self._rival[0]:
            self._rival = version, time.monotonic()
        unchanged = time.monotonic() - self._rival[1]
        age = time.time() - claim.written - _CLOCK_SKEW
        return max(unchanged, age) < min(claim.seconds, _LONGEST)

    def _write(self, over: str | None) -> bool:
        claim = Claim(self._holder, self._seconds, time.time())
        return self._area.swap(self._key, claim, over) is not None

    async def _keep(self, released: trio.Event) -> None:
        try:
            while not released.is_set():
                with trio.move_on_after(self._seconds / 5):
                    await released.wait()
                if self._keeping is released and self.alive():
                    await self._try(self._rewrite)
        finally:
            if self._keeping in (None, released):  # else it has been taken again
                with trio.move_on_after(_RELEASE_ON_EXIT, shield=True):
                    await self._try(self._delete)

    async def _try(self, write: Callable[[], None]) -> None:
        with suppress(ModelfsError):
            async with self._writing:
                await self._area.shelf.ask(write, insist=True)

    def _rewrite(self) -> None:
        if version := self._own_version():
            self._write(version)

    def _delete(self) -> None:
        if self._own_version():
            self._area.store.delete(*self._area.at(self._key))

    def _own_version(self) -> str | None:
        found, version = self._area.read(self._key, Claim)
        return version if found and found.holder == self._holder else None
