"""Which pins the config made, so that they can go when they leave it, and no others."""

from modelfs.cache.index import Index

_TABLE = "config_pins"  # made on first use, so any cache of format 1 opens


class Claims:
    """Pairs of a target in the config and what it pinned: `repo@commit` or an engine's path."""

    def __init__(self, index: Index) -> None:
        self._index = index
        exists = index.read("SELECT 1 FROM sqlite_master WHERE name = ?", _TABLE).fetchall()
        rows = index.read(f"SELECT target, pinned FROM {_TABLE}") if exists else ()
        self.pairs: set[tuple[str, str]] = set(rows)

    def claimants(self, pinned: str) -> set[str]:
        return {target for target, each in self.pairs if each == pinned}

    def add(self, target: str, pinned: str) -> None:
        self.pairs.add((target, pinned))
        self._index.write(
            f"CREATE TABLE IF NOT EXISTS {_TABLE} "
            "(target TEXT, pinned TEXT, PRIMARY KEY (target, pinned)) WITHOUT ROWID"
        )
        self._index.write(f"INSERT OR IGNORE INTO {_TABLE} VALUES (?, ?)", target, pinned)

    def drop(self, target: str, pinned: str) -> None:
        self.pairs.discard((target, pinned))
        self._index.write(f"DELETE FROM {_TABLE} WHERE target = ? AND pinned = ?", target, pinned)
