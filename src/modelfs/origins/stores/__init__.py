"""Object stores behind one blocking protocol: S3, AIStore and a local folder."""

from functools import lru_cache

from modelfs.config import Config
from modelfs.origins.stores.ais import AisStore
from modelfs.origins.stores.local import LocalStore
from modelfs.origins.stores.protocol import Entry, ObjectInfo, Page, Store
from modelfs.store_settings import MAX_STORES, AisSettings, LocalSettings, StoreSettings

__all__ = ["Entry", "ObjectInfo", "Page", "Store", "client"]


def client(settings: StoreSettings, config: Config) -> Store:
    """The one client for these settings. Making it reads no secret and sends nothing."""
    return _client(settings, config.stall_timeout, 2 * config.connections)


@lru_cache(2 * MAX_STORES)
def _client(settings: StoreSettings, timeout: float, connections: int) -> Store:
    if isinstance(settings, LocalSettings):
        return LocalStore(settings.path, timeout)
    if isinstance(settings, AisSettings):
        return AisStore(settings, timeout, connections)
    from modelfs.origins.stores.s3 import S3Store  # a host without S3 is spared its libraries

    return S3Store(settings, timeout, connections)
