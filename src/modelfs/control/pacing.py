"""Lets readers in between the steps of a command that works on many files."""

import time

import trio

_TURN = 0.02  # seconds


class Pace:
    def __init__(self) -> None:
        self._until = time.monotonic() + _TURN

    async def step(self) -> None:
        if time.monotonic() > self._until:
            await trio.sleep(0.001)  # the relay's threads open files only while the loop sleeps
            self._until = time.monotonic() + _TURN
