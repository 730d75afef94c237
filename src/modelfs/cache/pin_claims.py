"""Which pins the config made, so that they can go when they leave it, and no others."""

from modelfs.cache.index import Index


class Claims:
    """Pairs of a target in the config and what it pinned.

    That is `repo@commit`, or the path of an engine or of one object.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._claimants: dict[str, set[str]] = {}
        for target, pinned in index.read("SELECT target, pinned FROM config_pins"):
            self._claimants.setdefault(pinned, set()).add(target)

    def pairs(self) -> list[tuple[str, str]]:
        return [(target, pinned) for pinned, some in self._claimants.items() for target in some]

    def claimants(self, pinned: str) -> set[str]:
        return set(self._claimants.get(pinned, ()))

    def add(self, target: str, pinned: str) -> None:
        if target not in (claimants := self._claimants.setdefault(pinned, set())):
            claimants.add(target)
            self._index.write("INSERT OR IGNORE INTO config_pins VALUES (?, ?)", target, pinned)

    def drop(self, target: str, pinned: str) -> None:
        if rest := self._claimants.pop(pinned, set()) - {target}:
            self._claimants[pinned] = rest
        self._index.write("DELETE FROM config_pins WHERE target = ? AND pinned = ?", target, pinned)
