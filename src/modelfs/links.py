"""Follows symbolic links without looking anywhere that the caller rules out."""

import os
from collections.abc import Callable
from pathlib import Path

_MOST_LINKS = 40


def follow(
    path: Path, may_look: Callable[[Path], bool], *, by_name: bool = False
) -> tuple[Path | None, dict[Path, str]]:
    """Where an absolute path leads, whether or not that exists, and the links on the way.

    It leads to None through a loop, or through a place where `may_look` says no. With `by_name`,
    such a place is taken for no link instead.
    """
    here, ahead = Path("/"), list(reversed(path.parts))
    links: dict[Path, str] = {}
    hops = 0
    while ahead:
        name = ahead.pop()
        step = here.parent if name == ".." else Path("/") if name[0] == "/" else here / name
        allowed = may_look(step)
        if hops > _MOST_LINKS or not (allowed or by_name):
            return None, links
        if allowed and (target := _target(step)):
            links[step], hops = target, hops + 1
            ahead += reversed(Path(target).parts)
        else:
            here = step
    return here, links


def _target(path: Path) -> str | None:
    try:
        return os.readlink(path)
    except OSError, ValueError:
        return None
