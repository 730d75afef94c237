"""Turns facts into totals and events. It does no I/O, and belongs to the trio thread."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

import xxhash

from modelfs.selection import format_of
from modelfs.telemetry import events, facts, hooks, loads
from modelfs.telemetry.totals import Row, Runs, Totals

_PAUSE = 3  # seconds without a block that end a fetch


class Subject(NamedTuple):
    """What an entry is of."""

    model: str
    public: bool
    recipe: str | None = None
    seconds_a_byte: float = 0  # of an engine's last build

    @property
    def shown(self) -> str | None:
        return self.model if self.public else None


@dataclass
class _Fetch:
    subject: Subject
    files: set[str] = field(default_factory=set)
    formats: Counter[str] = field(default_factory=Counter)
    seconds: float = 0
    again: int = 0
    last: float = 0


class Recorder:
    def __init__(
        self,
        totals: Totals,
        subject: Callable[[str], Subject],
        emit: Callable[[events.Event], None],
    ) -> None:
        self.totals = totals
        self.changed = False
        self._subject = subject
        self._emit = emit
        self._fetches: dict[str, _Fetch] = {}

    def start(self, event: events.Start) -> None:
        self.totals.starts += 1
        self.changed = True
        self._emit(event)

    def command(self, event: events.Command) -> None:
        runs = self.totals.commands.setdefault(event.name, Runs())
        runs.runs += 1
        runs.failures += event.exit_code != 0
        runs.seconds += event.seconds
        self.changed = True

    def catch_up(self, *, stopping: bool = False) -> None:
        for _ in range(len(facts.queue)):
            self._take(facts.queue.popleft())
        loads.forget_old()
        now = time.monotonic()
        for entry, fetch in list(self._fetches.items()):
            if stopping or now - fetch.last > _PAUSE:
                self._end_fetch(entry)

    @hooks.harmless
    def _take(self, fact: facts.Fact) -> None:
        subject = self._subject(fact.entry)
        row = self.totals.row(subject.model, subject.recipe)
        self.changed = True
        match fact:
            case facts.Used():
                self._used(fact, subject, row)
            case facts.Landed():
                self._landed(fact, subject, row)
            case facts.Built():
                self._built(fact, subject, row)
            case facts.Evicted():
                self._evicted(fact, subject, row)
            case _:
                assert_never(fact)

    def _used(self, fact: facts.Used, subject: Subject, row: Row) -> None:
        saved = max(0, fact.cached - row.unused)
        row.unused -= fact.cached - saved
        row.last_used = int(time.time())
        seconds = (
            saved * subject.seconds_a_byte if subject.recipe else self.totals.fetch_time(row, saved)
        )
        for tally in self.totals.and_host(row):
            tally.loads += fact.first
            tally.saved_bytes += saved
            tally.saved_seconds += seconds

    def _landed(self, fact: facts.Landed, subject: Subject, row: Row) -> None:
        fetch = self._fetches.get(fact.entry) or _Fetch(subject)
        self._fetches[fact.entry] = fetch
        seconds = fact.arrived - max(fact.requested, fetch.last)  # so overlaps count once
        again = self._came_back(fact.digest, fact.size)
        for tally in self.totals.and_host(row):
            tally.fetched_bytes += fact.size
            tally.fetch_seconds += seconds
            if again:
                tally.returns += not fetch.again
                tally.returned_bytes += again
                tally.return_seconds += seconds
        row.unused += 0 if fact.awaited else fact.size
        fetch.subject, fetch.last = subject, fact.arrived
        fetch.files.add(fact.digest)
        fetch.formats[format_of(fact.path) or events.OTHER] += fact.size
        fetch.seconds += seconds
        fetch.again += again

    def _end_fetch(self, entry: str) -> None:
        if fetch := self._fetches.pop(entry, None):
            [(largest, _)], size = fetch.formats.most_common(1), fetch.formats.total()
            model, seconds = fetch.subject.shown, round(fetch.seconds, 3)
            self._emit(events.Fetch(model, largest, len(fetch.files), size, seconds, fetch.again))

    def _built(self, fact: facts.Built, subject: Subject, row: Row) -> None:
        again = not fact.error and self.totals.gone.pop(_short(fact.entry), None) is not None
        for tally in self.totals.and_host(row):
            tally.builds += 1
            tally.failed_builds += bool(fact.error)
            tally.build_seconds += fact.seconds
            if again:
                tally.returns += 1
                tally.returned_bytes += fact.size
                tally.return_seconds += fact.seconds
        row.unused += fact.size
        recipe, seconds = subject.recipe or events.OTHER, round(fact.seconds, 3)
        self._emit(events.Build(subject.shown, recipe, fact.size, seconds, fact.error, again))

    def _evicted(self, fact: facts.Evicted, subject: Subject, row: Row) -> None:
        self._end_fetch(fact.entry)
        size = sum(fact.files.values())
        # An engine may come back with other bytes, so it is known by its hash.
        gone = {fact.entry.partition("@")[0]: size} if subject.recipe else fact.files
        self.totals.gone.update((_short(name), lost) for name, lost in gone.items())
        for tally in self.totals.and_host(row):
            tally.evictions += 1
            tally.evicted_bytes += size
        row.unused = max(0, row.unused - size)
        self._emit(events.Evict(subject.shown, subject.recipe, size))

    def _came_back(self, digest: str, size: int) -> int:
        """How many of these bytes were here before."""
        lost = self.totals.gone.pop(key := _short(digest), 0)
        if lost > size:
            self.totals.gone[key] = lost - size
        return min(lost, size)


def _short(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode())[:12]
