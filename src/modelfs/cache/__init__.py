"""Content-addressed files on disk, their index, the budget and eviction."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from modelfs.cache import folder
from modelfs.cache.budget import Budget
from modelfs.cache.catalog import Catalog
from modelfs.cache.entries import Entries
from modelfs.cache.index import Index
from modelfs.cache.mapped import Mapped
from modelfs.cache.store import Store
from modelfs.config import Config
from modelfs.journal import Journal


@dataclass(frozen=True)
class Cache:
    index: Index
    store: Store
    entries: Entries
    mapped: Mapped
    budget: Budget
    catalog: Catalog
    journal: Journal


@contextmanager
def open_cache(config: Config, journal: Journal) -> Iterator[Cache]:
    """Evicts nothing: `Budget.resize` does."""
    with folder.claim(config.cache_dir), closing(Index(config.cache_dir)) as index:
        with _no_collections():
            store = Store(config.cache_dir, index, journal)
            entries = Entries(store, index)
            mapped = Mapped(store, entries, journal)
            budget = Budget(store, entries, mapped, config.limit, config.min_free)
            catalog = Catalog(index, entries, budget)
        try:
            yield Cache(index, store, entries, mapped, budget, catalog, journal)
        finally:
            entries.save_all()


@contextmanager
def _no_collections() -> Iterator[None]:
    """What a start makes lives on, and looking for garbage in it would double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()
