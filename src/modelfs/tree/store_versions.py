"""One version of one object, as a revision of one file.

Its key is `/stores/<store>/<bucket>/<key>@<id>.<origin>.<version>`, which with its size is all
that it takes to fetch it, in a later daemon too.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from modelfs.cache.catalog import Catalog, Revision, object_key
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.listing import Item, Listing
from modelfs.origins.protocol import Changed, Source, Stream
from modelfs.origins.stores import ObjectInfo, client
from modelfs.store_settings import StoreSettings
from modelfs.tree.place import TreePath

BUCKET = 3  # the length of a bucket's path
ITEM = 1  # the file's number in its revision's listing


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def origin_of(settings: StoreSettings) -> str:
    """Privacy is part of it, so that what a login has fetched is never served without one."""
    return fingerprint(settings.identity, settings.private)[:32]


def bucket_and_key(path: TreePath) -> tuple[str, str]:
    return path[2], "/".join(path[3:])


def file_of(origin: str, path: TreePath, info: ObjectInfo) -> Item:
    name = fingerprint(origin, path[2:], info.version)
    if info.xxh64:
        return Item(path[-1], info.size, Digest.of("xxh64", name[:48] + info.xxh64, info.size))
    return Item(path[-1], info.size, Digest.of("object", name, info.size))


def revision_of(
    catalog: Catalog, origin: str, private: bool, path: TreePath, info: ObjectInfo
) -> Revision:
    """It stays out of the index until it is kept."""
    file = file_of(origin, path, info)
    assert file.digest
    key = object_key(path, f"{file.digest.hex[:12]}.{origin}.{info.version}")
    revision = catalog.revisions.get(key) or catalog.revive(
        key, private, info.mtime, info.size, Listing([file]).pack()
    )
    catalog.restrict_one(revision, private)  # its store may have been private in between
    return revision


def is_from(revision: Revision, origin: str) -> bool:
    return _marks(revision)[1] == origin


def info_of(revision: Revision) -> ObjectInfo:
    return ObjectInfo(revision.size, _marks(revision)[2], revision.modified)


def _marks(revision: Revision) -> list[str]:
    return revision.key.partition("@")[2].split(".", 2)


class ObjectSource:
    """Finds its store in the worker's thread, by the settings of that moment."""

    seekable = True

    def __init__(self, config: Config, revision: Revision, on_changed: Callable[[], None]) -> None:
        self._config = config
        self._revision = revision
        self._on_changed = on_changed

    def locate(self, *, afresh: bool = False) -> None:
        with self.noticing():
            self._source().locate(afresh=afresh)

    def open(self, start: int, end: int, seek: bool) -> Stream:
        with self.noticing():
            source = self._source()
            return _ObjectStream(self, source, source.open(start, end, seek))

    def release(self, stream: Stream, healthy: bool) -> None:
        assert isinstance(stream, _ObjectStream)
        stream.source.release(stream.inner, healthy)

    def close(self) -> None:
        """A store's source holds nothing between two streams."""

    @contextmanager
    def noticing(self) -> Iterator[None]:
        try:
            yield
        except Changed:
            self._on_changed()
            raise

    def _source(self) -> Source:
        path = self._revision.object_path
        settings = self._config.stores.get(path[1])
        if not settings or not is_from(self._revision, origin_of(settings)):
            raise Changed(f"the store {path[1]} was changed or removed while this was being read")
        return client(settings, self._config).source(*bucket_and_key(path), info_of(self._revision))


class _ObjectStream:
    def __init__(self, owner: ObjectSource, source: Source, inner: Stream) -> None:
        self.source = source
        self.inner = inner
        self.position = inner.position
        self._owner = owner

    def readinto(self, buffer: memoryview) -> int:
        with self._owner.noticing():
            size = self.inner.readinto(buffer)
        self.position = self.inner.position
        return size

    def abort(self) -> None:
        self.inner.abort()
