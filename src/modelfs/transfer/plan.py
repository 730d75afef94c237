"""Which blocks to ask for next. Pure. `taken` has a 1 for each block that is here or on its way."""

from modelfs.cache.blob import BLOCK

MIN_RANGE, USUAL_RANGE, MAX_RANGE = 2, 8, 32  # blocks
_RANGE_SECONDS = 0.5  # a reader may have to wait for the end of a range
_RATE_A_FILE = 700e6  # bytes a second


def range_size(remaining: int, connections: int, link_rate: float) -> int:
    """Blocks a request. Each request costs the event loop the same, so a fast link gets long ones.

    The hash and the readers trail the link by all that is in flight, so that shrinks to half of
    what is left.
    """
    size = MAX_RANGE
    while size > USUAL_RANGE and size * connections * BLOCK > link_rate * _RANGE_SECONDS:
        size //= 2
    while size > MIN_RANGE and 2 * size * connections > remaining:
        size //= 2
    return size


def requests_a_file(connections: int, link_rate: float) -> int:
    """How many a file gets before the next has its turn. One core hashes a file, and the kernel
    lets one write to it at a time, so a fast link must fill several."""
    return max(1, connections // (1 + int(link_rate / _RATE_A_FILE)))


def onward(taken: bytearray, block: int, most: int) -> range:
    """The free `block`, and as many free ones after it as make `most`."""
    end = min(block + max(1, most), len(taken))
    after = taken.find(1, block, end)
    return range(block, end if after < 0 else after)


def around(taken: bytearray, block: int, size: int) -> range:
    """The run of free blocks through `block`, within its aligned window of `size`."""
    low = block - block % size
    high = min(low + size, len(taken))
    before, after = taken.rfind(1, low, block), taken.find(1, block, high)
    return range(low if before < 0 else before + 1, high if after < 0 else after)


def look_ahead(blocks_read: int) -> int:
    """How many blocks may be fetched for a reader who may want no more than a header."""
    return 2 * blocks_read + 7 if blocks_read else 0


def real_reading(blocks: int) -> int:
    """How many distinct blocks of a file must be read for it to count as being loaded.

    More for a large file, where a wrong guess costs more, and a GGUF header can be 20 MB.
    """
    return min(blocks, max(8, min(blocks // 32, 48)))
