"""Who may read private models and change the cache: root, the daemon's user and one group."""

import grp
import os
from collections.abc import Iterable

from modelfs.errors import Denied


class Access:
    def __init__(self, group: str) -> None:
        self.uid = os.geteuid()
        self._name = group
        try:
            self.gid: int | None = grp.getgrnam(group).gr_gid
        except KeyError:
            self.gid = None

    def trusts(self, uid: int, groups: Iterable[int]) -> bool:
        """`groups` is read only if the user alone does not settle it."""
        return uid in (0, self.uid) or (self.gid is not None and self.gid in groups)

    def require_reader(self, trusted: bool) -> None:
        if not trusted:
            raise self.refusal("read gated and private models, and their engines")

    def refusal(self, what: str) -> Denied:
        join = "join that group" if self.gid is not None else "create and join it, and remount"
        return Denied(
            f"only root, the daemon's user and the group {self._name} may {what}",
            f"{join}, then log in again",
        )
