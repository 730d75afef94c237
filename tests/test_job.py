"""One request's copy loop, over a source that gives reads of any length."""

import random

import pytest
import trio

from modelfs.cache.blob import BLOCK, Blob, block_count
from modelfs.digest import Digest
from modelfs.transfer.job import Job
from modelfs.transfer.throttle import Throttle
from tests.support.readers import content, sha

DATA = content(40 * BLOCK + 5)


class Ragged:
    """A source and its one stream."""

    def __init__(self, rng, seekable):
        self.rng, self.seekable, self.longest = rng, seekable, 0

    def open(self, start, end, seek):
        self.position = start if seek else 0
        return self

    def readinto(self, buffer):
        size = self.rng.choice([len(buffer), len(buffer), self.rng.randint(1, len(buffer))])
        buffer[:size] = DATA[self.position : self.position + size]
        self.position += size
        self.longest = max(self.longest, size)
        return size

    def release(self, stream, healthy):
        self.healthy = healthy


@pytest.mark.parametrize("seekable", [True, False])
@pytest.mark.parametrize("blocks", [range(1), range(3, 11), range(2, 34), range(9, 41)], ids=repr)
def test_each_block_is_announced_once_it_is_written_and_no_other_is_touched(
    tmp_path, blocks, seekable
):
    digest, path = Digest.of("sha256", sha(DATA), len(DATA)), tmp_path / "partial"
    blob = Blob.partial(digest, str(path), bytes(block_count(len(DATA))))
    source, announced = Ragged(random.Random(len(blocks)), seekable), []

    def on_block(block):
        with path.open("rb") as file:
            file.seek(block * BLOCK)
            assert file.read(BLOCK) == DATA[block * BLOCK : (block + 1) * BLOCK]
        announced.append(block)

    with path.open("w+b", buffering=0) as file:
        file.truncate(len(DATA))
        job = Job(source, blob, file, blocks, sample=False)
        trio.run(job.run, Throttle(0), on_block, trio.CapacityLimiter(1))
    assert (announced, job.written, source.healthy) == (list(blocks), len(blocks), True)
    assert (source.longest > BLOCK) == (len(blocks) == 32)
    written = path.read_bytes()
    assert not (written[: blocks.start * BLOCK] + written[blocks.stop * BLOCK :]).strip(b"\0")
