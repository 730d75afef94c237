"""Which blocks to ask for next. Pure. `taken` has a 1 for each block that is here or on its way."""

MAX_RANGE = 8  # blocks
MIN_RANGE = 2


def range_size(remaining: int, connections: int) -> int:
    """Blocks a request. The hash and the readers trail the link by all that is in flight, so
    that shrinks to a quarter of what is left."""
    size = MAX_RANGE
    while size > MIN_RANGE and 4 * size * connections > remaining:
        size //= 2
    return size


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
