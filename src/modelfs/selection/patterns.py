"""`--include` and `--exclude`."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from modelfs.errors import NotFound
from modelfs.selection.needed import Selection, needed


def choose(
    sizes: Mapping[str, int], include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> Selection:
    """What `include` matches, else what a loader needs, less what `exclude` matches."""

    def wanted(path: str) -> bool:
        return not any(_matches(path, pattern) for pattern in exclude)

    selection = Selection(_included(sizes, include), []) if include else needed(sizes, wanted)
    files = sorted(filter(wanted, selection.files))
    if selection.files and not files:
        raise NotFound("--exclude leaves no file to fetch")
    return Selection(files, selection.quantisations)


def _matches(path: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./").strip("/")
    return (
        path == pattern
        or path.startswith(f"{pattern}/")
        or fnmatchcase(path, pattern)
        or fnmatchcase(path, f"{pattern}/*")
    )


def _included(sizes: Mapping[str, int], patterns: Sequence[str]) -> list[str]:
    found: set[str] = set()
    for pattern in patterns:
        if not (matched := [path for path in sizes if _matches(path, pattern)]):
            raise NotFound(
                f"no file matches --include {pattern!r}",
                "`--include '*' --dry-run` lists every file",
            )
        found.update(matched)
    return list(found)
