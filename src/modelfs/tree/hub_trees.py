"""The file in which huggingface_hub keeps a commit's listing."""

import functools

import msgspec

from modelfs.digest import Digest
from modelfs.errors import Absent
from modelfs.listing import Item, Listing

MAX_FILES = 10_000  # the text stays in memory for as long as the kernel knows the file


@functools.lru_cache(maxsize=16)
def tree_file(listing: Listing, commit: str) -> bytes:
    if len(listing.files) > MAX_FILES:
        raise Absent(f"the revision has over {MAX_FILES:,} files", "the client lists it itself")
    files = {file.path: _entry(file, commit) for file in listing.files}
    return msgspec.json.encode({"format_version": 1, "files": files})


def _entry(file: Item, commit: str) -> dict[str, object]:
    if file.digest is None or file.digest.kind == "git":
        return {"size": file.size, "blob_id": file.digest.hex if file.digest else ""}
    lfs = {"lfs_sha256": file.digest.hex, "lfs_size": file.size}
    return {"size": file.size, "blob_id": _pointer_id(file.digest, commit), **lfs}


def _pointer_id(digest: Digest, commit: str) -> str:
    """Git holds a large file as a pointer, whose text follows from the file's hash and size."""
    version = "version https://git-lfs.github.com/spec/v1"
    pointer = f"{version}\noid sha256:{digest.hex}\nsize {digest.size}\n".encode()
    hasher = Digest.of("git", commit, len(pointer)).hasher()  # as long an id as the commit's
    hasher.update(memoryview(pointer))
    return hasher.hexdigest()
