"""Large things, made quickly: a cache of many revisions, and repos of many files or a huge one."""

import hashlib
import time
from contextlib import closing
from pathlib import Path

from modelfs.cache import folder, schema
from modelfs.digest import Digest
from modelfs.listing import Item, Listing
from tests.support.hub import Hub
from tests.support.repos import Blob, git_id

FILES = ("config.json", "merges.txt", "model.safetensors", "tokenizer.json", "vocab.json")


def repo_name(number: int) -> str:
    return f"owner-{number // 10}/model-{number}"


def content(number: int, name: str) -> bytes:
    """All repos share their vocabulary, as fine-tunes of one model do."""
    return f"{name} of {0 if name == 'vocab.json' else number}".encode()


def add_blob(cache: Path, data: bytes) -> Digest:
    digest = Digest.of("git", git_id("sha1", "blob", data), len(data))
    (cache / "blobs" / digest).write_bytes(data)
    return digest


def fill_cache(cache: Path, count: int) -> None:
    """As if `main` of this many repos had been read just now, in the order of their numbers."""
    folder.furnish(cache)
    now = time.time()
    with closing(schema.blank()) as index:
        for number in range(count):
            items, repo = [], repo_name(number)
            key = f"{repo}@{git_id('sha1', 'commit', repo.encode())}"
            for name in FILES:
                digest = add_blob(cache, content(number, name))
                index.execute("INSERT INTO uses VALUES (?, ?)", (key, str(digest)))
                items.append(Item(name, digest.size, digest))
            packed = (listing := Listing(items)).pack()
            row = key, now, listing.size, schema.seal(key.encode(), packed), packed
            index.execute("INSERT INTO revisions VALUES (?, 0, ?, ?, '', ?, ?)", row)
            index.execute("INSERT INTO refs VALUES (?, 'main', ?, NULL, ?)", (repo, key, now))
            index.execute("INSERT INTO entries VALUES (?, ?, 0, NULL)", (key, now - count + number))
        (cache / "index.db").write_bytes(index.serialize())


def small_files(count: int, *, flat: bool) -> dict[str, bytes]:
    """One set of shards in one folder, or else a hundred files to a folder."""
    paths = (
        f"part-{n:06}-of-{count:06}.json" if flat else f"folder-{n // 100}/file-{n}.json"
        for n in range(count)
    )
    return {path: b"file %d" % number for number, path in enumerate(paths)}


def commit_sparse(hub: Hub, repo: str, file: Path, size: int) -> dict[int, bytes]:
    """Publish holes with a mark at the start, the middle and the end. Gives the marks by offset.

    Hashing it would take minutes, so its digest is made up and it cannot be fetched whole.
    """
    marks = {at: b"%016d" % at for at in (0, size // 2, size - 16)}
    with file.open("wb") as sparse:
        for at, mark in marks.items():
            sparse.seek(at)
            sparse.write(mark)
    sha = hub.commit(repo, {file.name: b""})
    digest = hashlib.sha256(str(size).encode()).hexdigest()
    hub.repo(repo).commits[sha].files[file.name] = Blob(file, size, digest[:40], digest, 134)
    return marks
