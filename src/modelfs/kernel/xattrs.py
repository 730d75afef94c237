"""The extended attributes of a revision's files and folders. Reading them fetches nothing."""

from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.kernel.wire import XATTR_PREFIX


def of(cache: Cache, revision: Revision, number: int) -> dict[bytes, bytes]:
    listing = cache.catalog.listing(revision)
    item = listing.items[number]
    blobs = (cache.store.blobs.get(file.digest) for file in listing.below(number) if file.digest)
    values = {
        "commit": revision.commit if revision.is_model else None,
        "digest": item.digest and f"{item.digest.kind}:{item.digest.hex}",
        "cached": str(sum(blob.present for blob in blobs if blob)),
    }
    return {XATTR_PREFIX + name.encode(): text.encode() for name, text in values.items() if text}
