"""The use of a checkpoint's weights, under which its folder holds still."""

import time
from dataclasses import dataclass, field

from modelfs import processes
from modelfs.cache.entries import Entries

_MANY = 1024  # processes, at which those that have ended are forgotten


@dataclass(eq=False)
class Load:
    opened: dict[str, float] = field(default_factory=dict)  # when, by the key of each version
    loaders: set[int] = field(default_factory=set)  # processes that have had no error
    unknown_until: float = 0  # it began under other settings or another daemon, and may have more
    failed: bool = False  # somebody has needed a file that is gone

    def join(self, key: str, pid: int) -> None:
        self.opened[key] = time.time()
        if len(self.loaders) >= _MANY:
            self.loaders = set(filter(_is_running, self.loaders))
        self.loaders.add(_process_of(pid))

    def fail(self, pid: int) -> None:
        self.failed = True
        self.loaders.discard(_process_of(pid))

    def is_abandoned(self) -> bool:
        """Whether it has failed, and nobody is left who would mix two checkpoints."""
        return self.failed and not (
            time.monotonic() < self.unknown_until or any(map(_is_running, self.loaders))
        )

    def is_recent(self, entries: Entries, gap: float) -> bool:
        """Whether some of its weights are open, or were within `gap` seconds."""
        while self.opened:
            key, opened = next(iter(self.opened.items()))
            entry = entries.by_key.get(key)
            used = max(opened, entry.last_used if entry else 0)
            if (entry and entry.holds) or time.time() - used < gap:
                return True
            del self.opened[key]
        return False


def _process_of(thread: int) -> int:
    return int(processes.status(thread).get("Tgid", 0))


def _is_running(process: int) -> bool:
    status = processes.status(process)
    return bool(status) and not status["State"].startswith("Z")
