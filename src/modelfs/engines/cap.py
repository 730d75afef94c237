"""The optional cap on the number of engines in the cache."""

import logging

from modelfs.cache import Cache
from modelfs.config import Config
from modelfs.engines.registry import Engine, Registry
from modelfs.errors import NoSpace
from modelfs.telemetry import hooks

log = logging.getLogger(__name__)


class Cap:
    def __init__(self, cache: Cache, registry: Registry, config: Config) -> None:
        self._cache = cache
        self._registry = registry
        self._config = config

    def require_place(self, new: Engine) -> None:
        excess, idle = self._survey(new)
        if excess > len(idle):
            raise NoSpace(
                f"max_engines is {self._config.max_engines}, and that many are open or pinned",
                "raise it, or close or unpin an engine",
            )

    def trim(self, spare: Engine | None = None) -> None:
        excess, idle = self._survey(spare)
        for engine in idle[:excess]:
            log.info("evicted %s, to keep within max_engines", engine.path)
            if entry := self._registry.entry(engine):
                hooks.evicted(entry.key, self._cache.entries.freed_by(entry.files))
            self._registry.evict(engine)

    def _survey(self, new: Engine | None) -> tuple[int, list[Engine]]:
        """How many engines must go, with this one added, and those that may, in order."""
        if not self._config.max_engines:
            return 0, []
        self._cache.mapped.sweep()
        others = (engine for engine in self._registry.engines.values() if engine is not new)
        cached = {entry: engine for engine in others if (entry := self._registry.entry(engine))}
        idle = (entry for entry in cached if not entry.holds and not entry.pinned)
        excess = max(0, len(cached) + (new is not None) - self._config.max_engines)
        return excess, [cached[entry] for entry in self._cache.budget.first_to_go(idle)]
