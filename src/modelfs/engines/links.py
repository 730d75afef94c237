"""Follows symbolic links without looking anywhere that the caller rules out."""

import os
from collections.abc import Callable
from pathlib import Path

_MOST_LINKS = 40


def follow(path: Path, may_look: Callable[[Path], bool]) -> tuple[Path | None, dict[Path, str]]:
    """Where an absolute path leads, whether or not that exists, and the links on the way.

    It leads to None through a loop, or through a place where `may_look` says no.
    """
    here, ahead = Path("/"), list(reversed(path.parts))
    links: dict[Path, str] = {}
    hops = 0
    while ahead:
        name = ahead.pop()
        step = here.parent if name == ".." else Path("/") if name[0] == "/" else here / name
        if not may_look(step) or hops > _MOST_LINKS:
            return None, links
        try:
            links[step] = os.readlink(step)
        except OSError:
            here = step
        else:
            hops += 1
            ahead += reversed(Path(links[step]).parts)
    return here, links
