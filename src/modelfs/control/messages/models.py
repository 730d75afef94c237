"""Looking at models and managing them: `ls`, `path`, `why`, `unpin`, `rm` and `refresh`."""

from msgspec import Struct

from modelfs.control.messages.protocol import Repeatable, Tagged


class ListModels(Repeatable):
    """Answered by `list[Model]`, most recently used first."""


class Locate(Repeatable):
    """Answered by `Location`."""

    path: tuple[str, ...]


class Explain(Repeatable):
    """Answered by `Explanation`."""

    path: tuple[str, ...]


class Unpin(Tagged):
    """Answered by `list[Model]`: the revisions that were pinned."""

    path: tuple[str, ...]


class Remove(Tagged):
    """Answered by `Removed`."""

    path: tuple[str, ...]


class Refresh(Tagged):
    """Answered by `Refreshed`."""

    path: tuple[str, ...]


class Ref(Struct):
    name: str
    newer: str | None  # a newer commit that waits


class Model(Struct):
    repo: str
    commit: str
    refs: list[Ref]
    cached: int
    size: int  # of every file in the revision
    last_used: float | None  # Unix time
    pinned: bool
    private: bool  # gated or private
    open_files: int
    blocked: bool = False  # by `allow` or `deny`
    imported: bool = False  # and so never evicted


class Location(Struct):
    repo: str  # as the Hub spells it
    rev: str  # as it was asked for, decoded
    commit: str
    file: str  # below the revision's folder; "" for the folder itself


class Explanation(Struct):
    path: str
    ok: bool
    errno: str | None  # such as "ENOENT"
    cause: str  # what is wrong, or else the path's state
    remedy: str
    exit_code: int


class Kept(Struct):
    path: str
    reason: str  # such as "open in python (pid 12)" or "pinned"


class Removed(Struct):
    freed: int
    removed: list[str]  # repo@commit
    kept: list[Kept]


class Refreshed(Struct):
    repo: str
    rev: str
    old: str | None
    new: str
    old_pinned: bool
