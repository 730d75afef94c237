"""The tier's keys and records. Pure. What older hosts would misread needs a new TIER_VERSION."""

import hashlib

import msgspec
import xxhash
from msgspec import Struct

from modelfs import names
from modelfs.digest import PATTERN, Digest
from modelfs.errors import Corrupt
from modelfs.listing import MAX_FILES, Item, Listing
from modelfs.units import MIB

MAX_RECORD = 128 * MIB
SUMMED = MIB  # bytes of a file under each checksum
SUM = 8  # bytes in a checksum


class Sums(Struct):
    """Written after its file, so a file that has none is not there yet."""

    blocks: bytes  # XXH3-64 of each


class Files(Struct):
    """A revision's or an engine's."""

    digests: dict[str, str]  # by path
    seconds: float = 0  # that the build took

    @classmethod
    def of(cls, listing: Listing, seconds: float = 0) -> Files:
        return cls({file.path: str(file.digest) for file in listing.files}, seconds)

    def listing(self, *kinds: str) -> Listing:
        """Corrupt unless each digest starts with one of `kinds`."""
        digests = self.digests.values()
        valid = all(PATTERN.fullmatch(text) and text.startswith(kinds) for text in digests)
        if not valid or len(digests) > MAX_FILES or not 0 <= self.seconds < 1e9:
            raise Corrupt("a list of files is invalid")
        return Listing(Item(p, Digest(d).size, Digest(d)) for p, d in self.digests.items())


class Pointer(Struct):
    """Where a revision's name leads."""

    repo: str
    commit: str
    modified: float
    seen: float  # when the Hub said so; 0 if the publisher does not know

    def __post_init__(self) -> None:
        if not (names.is_repo_id(self.repo) and names.is_commit(self.commit)):
            raise ValueError("no repo and commit")
        if not 0 <= self.modified < 1 << 33:
            raise ValueError("no time")


class Claim(Struct):
    holder: str
    seconds: float  # that it lasts, unless it is written again
    written: float


def content(digest: str) -> str:
    return f"files/{digest}"


def sums(digest: str) -> str:
    return f"sums/{digest}"


def engine(engine_hash: str) -> str:
    return f"engines/{engine_hash}"


def lease(digest_or_hash: str) -> str:
    return f"leases/{digest_or_hash}"


def scout(repo: str, commit: str) -> str:
    return f"scouts/{_name(repo, commit)}"


def listing(repo: str, commit: str) -> str:
    return f"listings/{_name(repo, commit)}"


def pointer(repo: str, rev: str) -> str:
    """With no `rev`, it says only that the repo exists."""
    return f"refs/{_name(repo, rev)}"


def _name(repo: str, rev: str) -> str:
    """Hashed, so that every name is a valid key and none shows in the store's access log."""
    return hashlib.sha256(f"{repo.lower()}@{rev}".encode()).hexdigest()


def encode(key: str, record: Struct) -> bytes:
    text = msgspec.json.encode(record)
    return _seal(key, text) + b"\n" + text


def decode[R: Struct](key: str, data: bytes, kind: type[R]) -> R | None:
    """None for a record that is damaged, or belongs under another key."""
    seal, _, text = data.partition(b"\n")
    try:
        return msgspec.json.decode(text, type=kind) if seal == _seal(key, text) else None
    except ValueError, RecursionError:
        return None


def _seal(key: str, text: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(key.encode() + b"\n" + text).encode()
