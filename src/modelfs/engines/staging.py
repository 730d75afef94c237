"""The folder in which one build runs, and its share of the limit."""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from modelfs.cache import Cache
from modelfs.cache.blob import Blob
from modelfs.engines import outputs
from modelfs.errors import ModelfsError, NoSpace, as_error
from modelfs.units import MIB, format_size

log = logging.getLogger(__name__)

_HEADROOM = 256 * MIB  # kept free ahead of the builder, for what it writes between two looks
_MARGIN = MIB  # the room varies a little with the size of the index


class Staging:
    def __init__(self, cache: Cache, work: Path) -> None:
        self.work = work
        self.model, self.out = work / "in", work / "out"
        self._budget = cache.budget
        self.used = 0
        self.lacked = 0  # the room that it would have needed at least, if others were in its way
        self._room = 0
        self._inputs = 0

    def lay_out(self, inputs: Mapping[str, Blob]) -> None:
        """The inputs are hard links, so they take no space and need no daemon to be read."""
        for folder in (self.model, self.out, self.work / "tmp"):
            folder.mkdir(parents=True)
        for path, blob in inputs.items():
            (self.model / path).parent.mkdir(parents=True, exist_ok=True)
            os.link(blob.path, self.model / path)
            os.chmod(blob.path, 0o644)
        self._inputs = sum(blob.charged for blob in set(inputs.values()))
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
            raise self.outgrown(size) from None

    def take(self, room: int) -> None:
        self._budget.promise(room - self._room)
        self._room = room

    def outgrown(self, size: int) -> ModelfsError:
        """The builder's failure, unless this size would fit if it had the cache to itself."""
        others = self._budget.taken() - self._room - self._inputs
        cause = f"the builder outgrew the {format_size(self.most())} that the limit leaves for it"
        if others < _MARGIN or size + _MARGIN > self.most() + others:
            return ModelfsError(cause)
        self.lacked = size + _MARGIN
        return NoSpace(
            f"{cause}, while {format_size(others)} is open, pinned or being built",
            "raise the limit, or close or unpin a model",
        )


@asynccontextmanager
async def staging(cache: Cache) -> AsyncIterator[Staging]:
    stage = Staging(cache, cache.store.folder / "staging" / secrets.token_hex(8))
    try:
        yield stage
    finally:
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(outputs.clear, stage.work)
        except OSError as error:  # no reason to lose an engine that is published
            log.warning("%s stays until the next start: %s", stage.work, as_error(error).cause)
        finally:
            stage.take(0)


def clear_leftovers(cache: Cache) -> None:
    for work in (cache.store.folder / "staging").glob("[0-9a-f]" * 16):
        with suppress(OSError):  # on a read-only disk
            outputs.clear(work)
