"""The folders of the mount, down to a revision's own. Below that, its listing says the rest."""

from dataclasses import dataclass

from modelfs.cache.catalog import Revision

TreePath = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    path: TreePath
    revision: Revision | None = None
    name: str = ""  # of the repo, as the path spells it
    rev: str = ""
