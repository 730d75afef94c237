"""An engine's copy in the tier: a list of its outputs, written after the files."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from modelfs.cache.blob import Blob, block_count
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.errors import Corrupt, ModelfsError, NotFound, as_error
from modelfs.listing import Item, Listing
from modelfs.shared import copies, layout
from modelfs.shared.shelf import Area
from modelfs.transfer.job import Job
from modelfs.transfer.plan import USUAL_RANGE
from modelfs.transfer.throttle import Throttle

_CONNECTIONS = 8


@dataclass(frozen=True)
class Built:
    area: Area
    mark: Hashable
    files: list[Item]
    seconds: float


def find(engine_hash: str, area: Area) -> Built | None:
    record, version = area.read(layout.engine(engine_hash), layout.Files)
    if not record or not record.digests or area.is_condemned(mark := (engine_hash, version)):
        return None
    try:
        return Built(area, mark, record.listing(f"built-{engine_hash[:32]}").files, record.seconds)
    except Corrupt:
        return None


def upload(
    engine_hash: str, outputs: Listing, blobs: list[Blob], seconds: float, replace: bool, area: Area
) -> None:
    """Two builds of one hash may differ, and the first stays."""
    if find(engine_hash, area) and not replace:
        return
    for blob in blobs:
        if blob.digest.size:
            copies.upload(blob, area)
    area.write(layout.engine(engine_hash), layout.Files.of(outputs, seconds))
    area.pardon((engine_hash, area.read(layout.engine(engine_hash), layout.Files)[1]))


async def fetch(
    built: Built, throttle: Throttle, config: Config, paths: Mapping[Digest, Path]
) -> None:
    """Write each file at its path. Corrupt or NotFound if the tier's copy is damaged."""
    area, jobs, failures = built.area, set[Job](), list[ModelfsError]()
    threads = trio.CapacityLimiter(_CONNECTIONS)
    found = dict[Digest, copies.Copy]()
    ranges = _ranges(paths)

    async def copy_of(digest: Digest) -> copies.Copy:
        if not (
            copy := found.get(digest) or await area.shelf.ask(partial(copies.find, digest, area))
        ):
            raise NotFound("a file of an engine is missing")
        return found.setdefault(digest, copy)

    async def take(blob: Blob, blocks: range) -> None:
        copy = await copy_of(blob.digest)
        jobs.add(job := Job(copy, blob, blob.open("r+"), blocks, sample=False))
        try:
            await job.run(throttle, lambda _: None, threads)
        except Corrupt as error:
            area.condemn(copy.mark, error)
            raise
        finally:
            job.abort()
            jobs.remove(job)

    async def work() -> None:
        try:
            for blob, blocks in ranges:
                await take(blob, blocks)
        except Exception as error:
            failures.append(as_error(error))
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(min(_CONNECTIONS, config.connections)):
            nursery.start_soon(work)
        while nursery.child_tasks:
            await trio.sleep(0.02)
            for job in jobs:
                job.cut_if_stalled(config.stall_timeout)
    if failures:
        raise failures[0]


def _ranges(paths: Mapping[Digest, Path]) -> Iterator[tuple[Blob, range]]:
    for digest, path in paths.items():
        with path.open("xb") as file:
            file.truncate(digest.size)
        blob, blocks = Blob(digest, str(path)), range(block_count(digest.size))
        for first in blocks[::USUAL_RANGE]:
            yield blob, blocks[first : first + USUAL_RANGE]
