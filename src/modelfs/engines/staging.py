"""The folder in which one build runs, and its share of the limit."""

import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from modelfs.cache import Cache
from modelfs.cache.blob import Blob
from modelfs.engines import outputs
from modelfs.errors import ModelfsError, NoSpace
from modelfs.units import MIB, format_size

_HEADROOM = 256 * MIB  # kept free ahead of the builder, for what it writes between two looks


class Staging:
    def __init__(self, cache: Cache, work: Path) -> None:
        self.work = work
        self.model, self.out = work / "in", work / "out"
        self._budget = cache.budget
        self.used = 0
        self._room = 0

    def lay_out(self, inputs: Mapping[str, Blob]) -> None:
        """The inputs are hard links, so they take no space and need no daemon to be read."""
        for folder in (self.model, self.out, self.work / "tmp"):
            folder.mkdir(parents=True)
        for path, blob in inputs.items():
            (self.model / path).parent.mkdir(parents=True, exist_ok=True)
            os.link(blob.path, self.model / path)
            os.chmod(blob.path, 0o644)
        for name, _, _ in os.walk(self.model):
            os.chmod(name, 0o755)

    def most(self) -> int:
        """The room that it could have, with all evicted that may be."""
        return self._room + self._budget.spare()

    async def measure(self) -> None:
        """Evict for what the builder has written, and for what it may write next."""
        self.used = await trio.to_thread.run_sync(outputs.usage, self.work)
        headroom = min(_HEADROOM, self._budget.limit // 8, (self.most() - self.used) // 2)
        self.fit(self.used + max(0, headroom))

    def fit(self, size: int) -> None:
        try:
            self.take(size)
        except NoSpace:
            raise self.outgrown() from None

    def take(self, room: int) -> None:
        self._budget.promise(room - self._room)
        self._room = room

    def outgrown(self) -> ModelfsError:
        most = format_size(self.most())
        return ModelfsError(f"the builder outgrew the {most} that the limit leaves for it")


@asynccontextmanager
async def staging(cache: Cache) -> AsyncIterator[Staging]:
    stage = Staging(cache, cache.store.folder / "staging" / secrets.token_hex(8))
    try:
        yield stage
    finally:
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(outputs.clear, stage.work)
        finally:
            stage.take(0)


def clear_leftovers(cache: Cache) -> None:
    for work in (cache.store.folder / "staging").glob("[0-9a-f]" * 16):
        with suppress(OSError):  # on a read-only disk
            outputs.clear(work)
