"""Closes what a store gave while it was public, once the config makes it private."""

from modelfs.cache.catalog import Catalog, object_path
from modelfs.config import Config
from modelfs.engines.registry import Registry
from modelfs.names import STORES


def close_private_stores(config: Config, catalog: Catalog, registry: Registry) -> None:
    private = {(STORES, name) for name, store in config.stores.items() if store.private}
    for top in private:
        for revision in catalog.objects.below(top):
            catalog.restrict_one(revision, True)
    for spec in (it.spec for it in registry.engines.values() if not it.state.restricted):
        if object_path(spec.repo)[:2] in private:
            catalog.restrict(spec.repo, spec.commit, True)
