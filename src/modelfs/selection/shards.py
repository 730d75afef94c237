"""The names of a set of shards."""

import re
from collections.abc import Iterable

_SHARD = re.compile(r"(\d+)(?=(?:-of-|_of_|of)\d+)|(?<=consolidated[.-])(\d+)(?=[.-])")
SHARD_MARK = re.compile(r"[-_.]?(?:part)?\d+(?:-of-|_of_|of)\d+|(?<=consolidated)[.-]\d+")


def siblings(path: str, paths: Iterable[str]) -> list[str]:
    """The other shards of the set that `path` is in, from the next one on and round again."""
    if not (shard := split_shard(path)):
        return []
    before, number, after = shard
    others = []
    for other in paths:
        if other != path and other.startswith(before) and other.endswith(after):
            digits = other[len(before) : len(other) - len(after)]
            if digits.isdecimal():
                others.append((int(digits) < number, int(digits), other))
    return [other for _, _, other in sorted(others)]


def split_shard(path: str) -> tuple[str, int, str] | None:
    match = _SHARD.search(path, path.rfind("/") + 1)
    return (path[: match.start()], int(match[0]), path[match.end() :]) if match else None
