"""The loopback Hub, in a process of its own."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import NamedTuple

from tests.support.hub import Hub

LATENCY = 0.03
CONNECTION_RATE = 40e6
LINK_RATE = 400e6
LINKS = ("shaped", "uncapped")
SETTLE_SECONDS = 60


class Traffic(NamedTuple):
    sent: int
    api_calls: int
    resolves: int


class Origin:
    def __init__(self, tls: tuple[Path, Path] | None) -> None:
        # A real link keeps its pace however busy the client's cores are.
        with suppress(PermissionError):
            os.nice(-10)
        self._hub = Hub(tls)
        self._hub.start()

    def url(self) -> str:
        return self._hub.url

    def publish(self, repo: str, folder: Path) -> None:
        self._hub.commit(repo, {path.name: path for path in folder.iterdir()})

    def begin(self, link: str) -> None:
        """Choose the link and count from zero."""
        if link == "shaped":
            self._hub.shape(LATENCY, CONNECTION_RATE, LINK_RATE)
        else:
            self._hub.shape()
        self._hub.reset_counts()

    def sent(self) -> int:
        return self._hub.sent()

    def traffic(self, quiet: float) -> Traffic:
        """The counts once they stand still for `quiet` seconds, background fetches included."""
        deadline = time.monotonic() + SETTLE_SECONDS
        before = None
        while (now := self._counts()) != before and time.monotonic() < deadline:
            before = now
            time.sleep(quiet)
        return now

    def _counts(self) -> Traffic:
        hub = self._hub
        return Traffic(hub.sent(), hub.count("api", "other"), hub.count("resolve"))


class _Manager(BaseManager):
    pass


_Manager.register("Origin", Origin)


@contextmanager
def start_origin(tls: tuple[Path, Path] | None = None) -> Iterator[Origin]:
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Origin(tls)  # type: ignore[attr-defined]
