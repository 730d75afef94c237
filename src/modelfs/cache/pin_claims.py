"""Which pins the config made, so that they can go when they leave it, and no others."""

from modelfs.cache.index import Index


class Claims:
    """Pairs of a target in the config and what it pinned: `repo@commit` or an engine's path."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.pairs: set[tuple[str, str]] = set(index.read("SELECT target, pinned FROM config_pins"))

    def claimants(self, pinned: str) -> set[str]:
        return {target for target, each in self.pairs if each == pinned}

    def add(self, target: str, pinned: str) -> None:
        self.pairs.add((target, pinned))
        self._index.write("INSERT OR IGNORE INTO config_pins VALUES (?, ?)", target, pinned)

    def drop(self, target: str, pinned: str) -> None:
        self.pairs.discard((target, pinned))
        self._index.write("DELETE FROM config_pins WHERE target = ? AND pinned = ?", target, pinned)
