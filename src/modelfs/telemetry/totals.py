"""Running totals, which outlive the events that they came from."""

import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field


class Tally(Struct, kw_only=True):
    loads: int = 0
    saved_bytes: int = 0
    saved_seconds: float = 0
    fetched_bytes: int = 0
    fetch_seconds: float = 0
    builds: int = 0
    failed_builds: int = 0
    build_seconds: float = 0
    evictions: int = 0
    evicted_bytes: int = 0
    returns: int = 0  # fetches and builds of what had been evicted
    returned_bytes: int = 0
    return_seconds: float = 0


class Row(Tally, omit_defaults=True):
    """Of one model over all its revisions, or of its engines by one recipe."""

    model: str
    recipe: str | None = None
    last_used: float | None = None  # Unix time
    unused: int = 0  # bytes that came for a load that is yet to be, which will save none of them


class Runs(Struct):
    runs: int = 0
    failures: int = 0
    seconds: float = 0


class Totals(Struct):
    since: float = field(default_factory=time.time)
    starts: int = 0
    host: Tally = field(default_factory=Tally)
    rows: dict[str, Row] = {}
    commands: dict[str, Runs] = {}
    gone: dict[str, int] = {}  # evicted bytes, by a short hash of what they were of; oldest first

    def row(self, model: str, recipe: str | None) -> Row:
        key = f"{model} {recipe}" if recipe else model
        return self.rows.get(key) or self.rows.setdefault(key, Row(model, recipe))

    def and_host(self, row: Row) -> Iterator[Tally]:
        yield row
        yield self.host

    def fetch_time(self, row: Row, size: int) -> float:
        """Seconds that these bytes would take, by a measurement of at least as many, or 0.

        A smaller one may be all latency, and would make the weights seem to take days.
        """
        for tally in self.and_host(row):
            if tally.fetched_bytes >= size > 0:
                return size * tally.fetch_seconds / tally.fetched_bytes
        return 0

    def pack(self, room: int) -> bytes:
        """To fit, it forgets the oldest evictions and the least used rows. `host` stays whole."""
        while len(packed := msgspec.json.encode(self)) > room and (self.gone or self.rows):
            if len(msgspec.json.encode(self.gone)) > room // 3 or not self.rows:
                self.gone = dict(list(self.gone.items())[len(self.gone) // 4 + 1 :])
            else:
                rows = sorted(self.rows.items(), key=lambda pair: standing(pair[1]))
                self.rows = dict(rows[len(rows) // 4 + 1 :])
        return packed


def standing(row: Row) -> tuple[int, float]:
    return row.loads, row.last_used or 0
