"""The listings that were used last, ready to read."""

from collections import OrderedDict

from modelfs.listing import Listing

_MOST_ITEMS = 500_000  # of all together; two listings stay whatever their size
_MOST = 256


class Unpacked:
    def __init__(self) -> None:
        self._kept = OrderedDict[str, tuple[bytes, Listing]]()
        self._items = 0

    def get(self, key: str, packed: bytes) -> Listing:
        found = self._kept.get(key)
        if not found or found[0] is not packed:
            return self.put(key, packed, Listing.unpack(packed))
        self._kept.move_to_end(key)
        return found[1]

    def put(self, key: str, packed: bytes, listing: Listing) -> Listing:
        self.drop(key)
        self._kept[key] = packed, listing
        self._items += len(listing.items)
        while len(self._kept) > (2 if self._items > _MOST_ITEMS else _MOST):
            self.drop(next(iter(self._kept)))
        return listing

    def drop(self, key: str) -> None:
        if found := self._kept.pop(key, None):
            self._items -= len(found[1].items)
